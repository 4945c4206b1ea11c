"""The tokens that can begin an enum's text. A model splits its probability for `rocket` over `r`, `ro` and `rock`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.models.base import Family

Node = dict[str, Any]  # of a normalised schema

_LONGEST = 16  # characters in a token that is looked for


def opening_tokens(family: Family, schema: str, most: int) -> dict[int, str]:
    """With their text, in the schema's order."""
    options: list[str] = []
    json.loads(schema, object_hook=lambda node: options.extend(_listed(node)))
    found: dict[int, str] = {}
    for start in (option[:length] for option in options for length in range(1, 1 + min(len(option), _LONGEST))):
        if len(found) >= most:
            break
        tokens = family.tokenizer.encode_plain(start)
        if len(tokens) == 1 and family.decode(tokens) == start:
            found[tokens[0]] = start
    return found


def own_openings(schema: str, answer: str, openings: Mapping[int, str]) -> Iterator[set[int]]:
    """For each value of a valid answer in order, the tokens that begin it and nothing else that its place allows."""
    for value, nodes in _values(json.loads(answer, object_pairs_hook=tuple), [json.loads(schema)]):
        listed = [_listed(node) for node in nodes if "string" in node["type"]]
        if not (isinstance(value, str) and listed and all(listed)):
            yield set()
            continue
        others = {option for options in listed for option in options} - {value}
        starts = {token: text for token, text in openings.items() if value.startswith(text)}
        yield {token for token, text in starts.items() if not any(other.startswith(text) for other in others)}


def _listed(node: Node) -> list[str]:
    options = node["enum"] if isinstance(node.get("enum"), list) else [node.get("const")]
    return [option for option in options if isinstance(option, str)]


def _values(value: Any, nodes: Sequence[Any]) -> Iterator[tuple[Any, list[Node]]]:
    """Each value, with the schemas that its place allows. An object is a tuple of pairs, as keys may repeat."""
    nodes = list(_alternatives(nodes))
    if isinstance(value, tuple):
        for name, item in value:
            yield from _values(item, [n.get("properties", {}).get(name, n.get("additionalProperties")) for n in nodes])
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from _values(item, [[*node.get("prefixItems", ())[at:], node.get("items")][0] for node in nodes])
    else:
        yield value, nodes


def _alternatives(nodes: Sequence[Any]) -> Iterator[Node]:
    for node in nodes:
        if isinstance(node, dict):
            yield from _alternatives(node["anyOf"]) if "anyOf" in node else [node]
