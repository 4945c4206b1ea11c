"""Write a checkpoint with SmolVLM-256M's sizes and random weights, for whole jobs where no hub is in reach.

python -m benchmarks.tower_checkpoint FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.tower_cases import CASES
from tests.support.checkpoints import write_checkpoint

TEXT = {
    "vocab_size": 49_280,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}


def write_smolvlm(folder: Path) -> Path:
    """The tokenizer stays the tests' small one, so most generated tokens decode to nothing."""
    case = CASES["smolvlm"]
    write_checkpoint("smolvlm", folder, text=TEXT, vision=case.config["vision_config"])
    for name, changes in {
        "config.json": {"scale_factor": case.config["scale_factor"]},
        "processor_config.json": {"image_seq_len": 64},
        "preprocessor_config.json": {"size": {"longest_edge": 2048}},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    file = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    inputs = case.config["vision_config"]["hidden_size"] * case.config["scale_factor"] ** 2
    projection = torch.randn(TEXT["hidden_size"], inputs, generator=torch.Generator().manual_seed(0)) / inputs**0.5
    weights["model.connector.modality_projection.proj.weight"] = projection.bfloat16()
    save_file(weights, file, {"format": "pt"})
    return folder


if __name__ == "__main__":
    print(write_smolvlm(Path(sys.argv[1])))
