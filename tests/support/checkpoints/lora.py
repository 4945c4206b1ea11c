import re

from safetensors import safe_open
from safetensors.torch import save_file

from tests.support.checkpoints.parts import Weights, write_json

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
LINEAR_ATTENTION = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
TOWER = re.compile(r"vis(ual|ion)|audio|connector|projector")
SKIPPED = re.compile(r"mtp\.|\.experts\.")
# PEFT names modules as transformers does, which for Inkling is not as they are stored.
INKLING = {"model.llm.": "model.language_model."} | {
    f".attn.{stored}": f".self_attn.{loaded}"
    for stored, loaded in zip(("wq_du", "wk_dv", "wv_dv", "wo_ud"), ATTENTION, strict=True)
}


def write(folder, checkpoint, targets=ATTENTION + LINEAR_ATTENTION + MLP, rank=8, seed=0, tower=False):
    """Adapt the projections whose last name is in `targets`: the language model's, or the tower's instead."""
    weights, modules = Weights(seed), []
    for module, (outputs, inputs) in sorted(_matrices(checkpoint).items()):
        wanted = module.rpartition(".")[2] in targets and bool(TOWER.search(module)) == tower
        if wanted and not SKIPPED.search(module):
            weights.linear(f"base_model.model.{module}.lora_A", rank, inputs)
            weights.linear(f"base_model.model.{module}.lora_B", outputs, rank, gain=0.25)
            modules.append(module)
    assert modules, f"{checkpoint} has none of {targets}"
    save_file(dict(weights), folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(checkpoint),
        "r": rank,
        "lora_alpha": 2 * rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": modules,
    }
    write_json(folder / "adapter_config.json", config)


def _matrices(checkpoint):
    shapes = {}
    for path in checkpoint.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in list(file.keys()):
                shape = file.get_slice(name).get_shape()
                for stored, loaded in INKLING.items():
                    name = name.replace(stored, loaded)
                if len(shape) == 2:
                    shapes[name.removesuffix(".weight")] = shape
    return shapes
