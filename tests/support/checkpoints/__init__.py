"""Tiny random-weight checkpoints, laid out on disk as their publishers lay out the real ones."""

from importlib import import_module
from pathlib import Path


def write_checkpoint(family, folder, **options):
    """Write the checkpoint of the module in this folder that is named `family`. See each module's `write`.

    All take `seed`, `dtype` (of the stored weights), and `text` and `vision` (changes to config.json).
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    import_module(f"{__name__}.{family}").write(folder, **options)
    return folder


def write_adapter(checkpoint, folder, **options):
    """Write a PEFT LoRA adapter for one of these checkpoints. See `lora.write`."""
    return write_checkpoint("lora", folder, checkpoint=Path(checkpoint), **options)
