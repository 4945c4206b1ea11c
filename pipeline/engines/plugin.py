"""vLLM calls `register` in each of its processes, for everyone who has mmpipe installed.

It does nothing unless one of our engines started that process and set the variable.
"""

import json
import logging
import os
from typing import Any

from pipeline.engines.startup import one_line

# A JSON object. `errors` is a file for the causes of failures. When the engine takes embeddings,
# `model` ("module:Class") stands in for `architecture`, and `media_tokens` bounds one item.
VARIABLE = "MMPIPE_VLLM_PLUGIN"


def settings() -> dict[str, Any]:
    return json.loads(os.environ.get(VARIABLE) or "{}")


def register() -> None:
    if not (chosen := settings()):
        return
    from vllm import ModelRegistry, __version_tuple__

    if __version_tuple__[:2] < (0, 35):
        from pipeline.engines import block_copies

        block_copies.mend()
    for fatal in ("vllm.v1.engine.core", "vllm.v1.executor"):  # other loggers report faults that vLLM gets over
        logging.getLogger(fatal).addHandler(_CauseWriter(logging.ERROR))
    if "model" in chosen:
        # The stock name stays, because vLLM keys cache dtypes, graph modes and tokenizers on it.
        ModelRegistry.register_model(chosen["architecture"], chosen["model"])


class _CauseWriter(logging.Handler):
    """vLLM tells its caller only that a process failed, so the exception is passed on through a file."""

    def emit(self, record: logging.LogRecord) -> None:
        path = settings().get("errors", "")
        if record.exc_info and (error := record.exc_info[1]) and os.path.exists(path):
            with open(path, "a") as file:
                print(one_line(error), file=file)
