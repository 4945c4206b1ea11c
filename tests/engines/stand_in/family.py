from safetensors.torch import load_file

from pipeline.config.model import ModelConfig
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.inkling.family import Inkling
from tests.support.checkpoints import write_checkpoint
from tests.support.checkpoints.parts import Weights, llama_config


class StandIn(Inkling):
    """Its plugin model is the one in this package."""

    name = "inkling_stand_in"
    has_vllm_cpu_kernels = True


def write_stand_in(folder):
    """Inkling's config, tokenizer, towers and speculative weights. Returns the family and the Llama's weights."""
    write_checkpoint("inkling", folder, text={"unpadded_vocab_size": None})
    weights = Weights(0)
    weights.llama("model", "lm_head", llama_config())
    llama = dict(weights)
    for file in folder.glob("*.safetensors"):
        weights.update({name: value.clone() for name, value in load_file(file).items() if ".llm." not in name})
        file.unlink()
    (folder / "model.safetensors.index.json").unlink()
    weights.save(folder, "float32")
    return StandIn(Checkpoint.open(str(folder), None), ModelConfig(str(folder), dtype="float32")), llama
