"""Importing this imports vLLM, without the search for cycles that would otherwise take a tenth of the time.

It is no more than a plain program has imported when vLLM forks it: a model's own modules may touch the GPU.
"""

import gc
from importlib import import_module

_collecting = gc.isenabled()
gc.disable()
try:
    import_module("vllm.v1.engine.async_llm")
    gc.freeze()
finally:
    if _collecting:
        gc.enable()
