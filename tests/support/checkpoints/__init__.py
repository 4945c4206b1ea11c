"""Tiny random-weight checkpoints, laid out on disk as their publishers lay out the real ones."""

from importlib import import_module
from pathlib import Path


def write_checkpoint(family, folder, **options):
    """Write one of smolvlm, qwen3_5, llama4, kimi_vl, inkling or generic. See each module's `write`.

    All take `seed`, `dtype` (of the stored weights), and `text` and `vision` (entries to change in config.json).
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    import_module(f"{__name__}.{family}").write(folder, **options)
    return folder
