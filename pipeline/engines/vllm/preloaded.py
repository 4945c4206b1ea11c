"""Importing this imports vLLM, without the search for cycles that would otherwise take a tenth of the time.

It is no more than a plain program has imported when vLLM forks it: a model's own modules may touch the GPU.
"""

import gc
from importlib import import_module

from pipeline.io.collector import collector_paused

with collector_paused():
    import_module("vllm.v1.engine.async_llm")
    gc.freeze()
