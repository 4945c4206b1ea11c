"""How sure the model was of a text, or of each value in a JSON answer, from the probabilities of its tokens."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import Any

import pyarrow as pa

from pipeline.errors import RowError
from pipeline.models.base import Family
from pipeline.records import Completion

# In valid JSON: a string, which is a key if a colon follows it, or else a number, true, false or null.
_SCALAR = re.compile(r'"(?:[^"\\]|\\.)*"(?P<key>\s*:)?|[^\s"\[\]{},:]+')
_ENDING = re.compile(r'"?[\]}]{0,4},?')  # 123 spellings, which an engine can watch at once


def token_probabilities(completion: Completion) -> list[float]:
    if len(completion.logprobs) != len(completion.token_ids):
        raise RowError("refused", "This engine gives no probabilities: remove the task's confidence.")
    return [math.exp(step[token]) for token, step in zip(completion.token_ids, completion.logprobs, strict=True)]


def ending_tokens(family: Family) -> dict[int, str]:
    """The tokens that close a JSON value, with their text."""
    brackets = ("".join(run) for length in range(5) for run in product("]}", repeat=length))
    spellings = map("".join, product(("0", '0"'), brackets, ("", ",")))
    tokens = sorted({token for text in spellings for token in family.tokenizer.encode_plain(text)})
    return {token: text for token in tokens if (text := family.decode([token])) and _ENDING.fullmatch(text)}


def value_probabilities(
    family: Family, completion: Completion, endings: Mapping[int, str], openings: Iterator[set[int]]
) -> list[float]:
    """For each value in order, the probability that the model spells it and then ends it.

    The token that ends a value also says what comes next, such as whether a list goes on. That is no doubt about the
    value, so all the `endings` count there together. `openings` has for each value the first tokens that can lead to no
    other, which count as well.
    """
    chances = token_probabilities(completion)
    # A character that two tokens share decodes wrongly here, which leaves the JSON's structure as it is.
    pieces = ["" if token in family.stop_token_ids else family.decode([token]) for token in completion.token_ids]
    text, (*starts, _) = "".join(pieces), accumulate(map(len, pieces), initial=0)
    found = []
    for value in _SCALAR.finditer(text):
        if value["key"]:
            continue
        quoted = value[0].startswith('"')
        # The space before a value may be a token, which the model chose over ` null`.
        start, end = value.start() - text.endswith(" ", 0, value.start()), value.end() - quoted
        first, after = min(bisect_left(starts, start), bisect_right(starts, start) - 1), bisect_left(starts, end)
        chance = math.prod(chances[first:after])
        if after < len(starts) and starts[after] == end:
            alike = {token for token, ending in endings.items() if ending.startswith('"') == quoted}
            step = completion.logprobs[after]
            chance *= min(1, sum(math.exp(step[token]) for token in alike | {completion.token_ids[after]}))
        inner = bisect_right(starts, value.start() + 1) - 1  # a token that begins just inside the quote, if any does
        if (own := next(openings, None)) and starts[inner] > value.start():
            others = sum(math.exp(completion.logprobs[inner][token]) for token in own - {completion.token_ids[inner]})
            chance = min(1, chance + math.prod(chances[first:inner]) * others)
        found.append(chance)
    return found


def shaped_like(texts: Sequence[str | None], probabilities: Sequence[Sequence[float]], kind: pa.DataType) -> pa.Array:
    """JSON answers whose column has this type, with its probability in place of each value."""

    def substitute(text: str, chances: Sequence[float]) -> Any:
        left = iter(chances)
        return _fitted(json.loads(_SCALAR.sub(lambda value: value[0] if value["key"] else str(next(left)), text)), kind)

    shaped = [text and substitute(text, chances) for text, chances in zip(texts, probabilities, strict=True)]
    return pa.array(shaped, _of_floats(kind))


def _fitted(value: Any, kind: pa.DataType) -> Any:
    """A null that stands for a whole list or object has no place for its probability."""
    if isinstance(value, list):
        return [_fitted(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        is_map = pa.types.is_map(kind)
        return {name: _fitted(item, kind.item_type if is_map else kind[name].type) for name, item in value.items()}
    return None if pa.types.is_nested(kind) else value


def _of_floats(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _of_floats(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, _of_floats(kind.item_type))
    return pa.list_(_of_floats(kind.value_type)) if pa.types.is_list(kind) else pa.float64()
