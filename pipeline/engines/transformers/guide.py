"""Keeps an answer inside its JSON Schema, with the library that vLLM uses for it."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from llguidance import LLMatcher

from pipeline.errors import RowError

if TYPE_CHECKING:
    from pipeline.models.base import Family


class Guide:
    def __init__(self, family: Family, schema: str, size: int) -> None:
        self._matcher = _fresh_matcher(family, schema, size).deep_copy()
        self._size = size

    def forbidden(self) -> torch.Tensor:
        """A flag for each token of the vocabulary."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise RowError("refused", f"The schema cannot guide this answer: {self._matcher.get_error()[:300]}")
        return torch.from_numpy(np.unpackbits(bits, count=self._size, bitorder="little") == 0)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)


@lru_cache(64)
def _fresh_matcher(family: Family, schema: str, size: int) -> LLMatcher:
    return LLMatcher(_vocabulary(family, size), LLMatcher.grammar_from_json_schema(schema), log_level=0)


@lru_cache(1)
def _vocabulary(family: Family, size: int) -> Any:
    return family.tokenizer.for_guidance(max(size, family.tokenizer.size), list(family.stop_token_ids))
