"""Run with the official wheel first on the path. It has no CPU kernels, but its front end is plain Python."""

import asyncio
import inspect
import json
import os
import pickle
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import vllm
from vllm.platforms import current_platform

from pipeline.engines import open_engine, plugin
from pipeline.engines.vllm import lora, settings
from pipeline.records import Sampling


def overrides(ours):
    """Each attribute that one of our classes defines, beside what vLLM's base class has under that name."""
    mine = [cls for cls in ours.__mro__ if cls.__module__.startswith("pipeline.")]
    base = next(cls for cls in ours.__mro__ if cls.__module__.startswith("vllm."))
    names = {name for cls in mine for name in vars(cls) if name == "__init__" or not name.startswith("__")}
    return {
        name: [describe(getattr(cls, name, "absent")) for cls in (ours, base)]
        for name in names - {"_abc_impl", "_is_protocol", "_processor_factory"}
    }


def describe(attribute):
    if not inspect.isfunction(attribute):
        return "absent" if attribute == "absent" else "value"
    return [(name, parameter.kind.name) for name, parameter in inspect.signature(attribute).parameters.items()]


def bind_calls():
    from vllm.v1.engine.async_llm import AsyncLLM

    inspect.signature(AsyncLLM.from_vllm_config).bind("config", disable_log_stats=False)
    inspect.signature(AsyncLLM.generate).bind("self", "prompt", "params", "id", lora_request=None)
    inspect.signature(AsyncLLM.shutdown).bind("self", timeout=1)
    inspect.signature(AsyncLLM.add_lora).bind("self", lora.requests({"name": "/adapter"})["name"])


async def hand_off(family, spec, prompt):
    """What would reach the engine core for two like requests, and what the model makes of the first."""
    from vllm.model_executor.model_loader import get_model_cls
    from vllm.multimodal.utils import group_and_batch_mm_items
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine.input_processor import InputProcessor

    architecture, model = settings.plugin_model(family)
    os.environ[plugin.VARIABLE] = json.dumps({"architecture": architecture, "model": model, "media_tokens": 512})
    plugin.register()
    engine = open_engine(family, spec)
    config = engine._launch._configure(family.config.name, settings.engine_arguments(family, spec))
    assert config.parallel_config.placement_group is None
    engine.llm = SimpleNamespace(model_config=config.model_config)
    renderer = renderer_from_config(config)
    processor = InputProcessor(config, renderer)
    requests = []
    text = engine._params(Sampling(4, 0.5, seed=1, stop=("x",), repetition_penalty=1.2, watched=()))
    for params in (text, engine._params(Sampling(2, watched=(1, 2)), allowed_token_ids=[1])):
        (rendered,) = await renderer.render_cmpl_async([await engine._request(prompt)])
        requests.append(processor.process_inputs("id", rendered, params, ("generate",)))
    first, second = requests
    chosen = get_model_cls(config.model_config)
    assert chosen is pkgutil.resolve_name(model)
    bare = chosen.__new__(chosen)
    rows = [
        embedding
        for item in first.mm_features
        for _, batch in group_and_batch_mm_items([item.data])
        for embedding in bare.embed_multimodal(**batch)
    ]
    positions = None
    if chosen.grid_field:
        bare.__dict__["config"] = config.model_config.hf_config
        positions = bare.get_mrope_input_positions(first.prompt_token_ids, first.mm_features)[0].tolist()
    limits = config.model_config.multimodal_config
    return {
        "hooks": overrides(chosen),
        "towers_off": [limits.get_limit_per_prompt(kind) for kind in ("image", "video", "audio")] == [0, 0, 0],
        "token_ids": first.prompt_token_ids,
        "places": [item.mm_position.extract_embeds_range() for item in first.mm_features],
        "keys": [item.mm_hash for item in first.mm_features],
        "rows": [embedding.to(torch.float32).numpy() for embedding in rows],
        "sent_again": [item.data is not None for item in second.mm_features],
        "positions": positions,
    }


def main(exchange):
    type(current_platform).device_type = "cpu"  # there is no GPU to detect
    from pipeline.engines.vllm import handoff

    bind_calls()
    classes = (handoff.Items, handoff.Info, handoff.NoDummies, handoff.Processor)
    report = {"version": vllm.__version__, "hooks": {cls.__name__: overrides(cls) for cls in classes}}
    for name, request in pickle.loads(exchange.read_bytes()).items():
        report[name] = asyncio.run(hand_off(*request))
    exchange.write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
