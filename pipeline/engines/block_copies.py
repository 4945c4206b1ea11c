"""Inside vLLM before 0.35: copy all of a cache block when a request goes on from the middle of a shared one.

A recurrent layer and an attention layer may keep their caches at one address. Those releases copy only the first cache
that they find there, so the other layer goes on from part of its prefix, and the answer is wrong.
"""

import sys
from collections.abc import Iterable
from typing import Any

from vllm.v1.worker import utils

_NAME = "copy_kv_cache_blocks_inplace"


def mend() -> None:
    stock = utils.copy_kv_cache_blocks_inplace

    def copy_each(caches: Iterable[Any], *arguments: Any) -> None:
        for cache in caches:
            stock([cache], *arguments)

    for name, module in list(sys.modules.items()):  # the model runners import it by name
        if name.startswith("vllm.v1.worker.") and vars(module).get(_NAME) is stock:
            setattr(module, _NAME, copy_each)
