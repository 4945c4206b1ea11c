"""Mixed into vLLM's workers, to look at the model that they loaded."""


class Probe:
    def describe_model(self):
        model = self.get_model()
        return {
            "module": type(model).__module__,
            "parameters": {name: [list(p.shape), str(p.dtype)] for name, p in model.named_parameters()},
            "methods": {
                name: type(module.quant_method).__name__
                for name, module in model.named_modules()
                if getattr(module, "quant_method", None) is not None
            },
        }


async def describe_model(engine):
    """One description for each rank."""
    return await engine.llm.collective_rpc("describe_model")
