"""vLLM calls `register` in each of its processes, for everyone who has mmpipe installed.

It does nothing unless one of our engines started that process and set the variable.
"""

import json
import os

# JSON: {"architecture": the stock name, "model": "module:Class", "media_tokens": the longest item}
VARIABLE = "MMPIPE_VLLM_PLUGIN"


def register() -> None:
    if not (request := os.environ.get(VARIABLE)):
        return
    from vllm import ModelRegistry

    # The stock name stays, because vLLM keys cache dtypes, graph modes and tokenizers on it.
    settings = json.loads(request)
    ModelRegistry.register_model(settings["architecture"], settings["model"])
