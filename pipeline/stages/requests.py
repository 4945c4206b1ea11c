"""Scanned rows to requests: tokens, sampling settings and the key that an answer is stored under."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import RowError
from pipeline.job import TaskConfig
from pipeline.keys import hash_bytes, hash_values
from pipeline.prompts import Prompter
from pipeline.recipe import Recipe
from pipeline.records import MediaInfo, MediaKind, Sampling
from pipeline.schemas import REQUESTS

_BATCH_ROWS = 8192


def build_requests(rows: pa.Table, recipe: Recipe) -> pa.Table:
    parts = [REQUESTS.empty_table()]
    for name in recipe.job.tasks:
        builder = _TaskRequests(name, recipe)
        parts += [builder.build(rows.slice(start, _BATCH_ROWS)) for start in range(0, len(rows), _BATCH_ROWS)]
    return pa.concat_tables(parts)


def row_sampling(task: TaskConfig, own: str | None, row_id: str) -> Sampling:
    """`own` is the settings that came with the row's conversation, as JSON."""
    values = {name: getattr(task, name) for name in ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")}
    if own and task.prompt is None:
        values |= json.loads(own)
    if not values["temperature"]:
        return Sampling(values["max_tokens"], stop=tuple(values["stop"]))
    values.update(seed=int(hash_values(values["seed"], row_id)[:15], 16), stop=tuple(values["stop"]))
    return Sampling(**values)


class _TaskRequests:
    def __init__(self, name: str, recipe: Recipe) -> None:
        self._name = name
        self._recipe = recipe
        self._task = recipe.job.tasks[name]
        self._task_key = recipe.task_key(name)
        self._prompter = Prompter(name, self._task)
        self._tokenise = lru_cache(1024)(self._tokenise_json)
        self._media_tokens = lru_cache(4096)(self._count_media_tokens)
        self._describe = lru_cache(1024)(self._describe_sampling)

    def build(self, rows: pa.Table) -> pa.Table:
        requests = pa.Table.from_pylist(list(self._requests(rows)), REQUESTS)
        for name in ("place", "media"):
            requests = requests.set_column(REQUESTS.get_field_index(name), name, rows[name])
        errors = pc.if_else(pc.is_valid(rows["error"]), rows["error"], requests["error"])
        return requests.set_column(REQUESTS.get_field_index("error"), "error", errors).cast(REQUESTS)

    def _requests(self, rows: pa.Table) -> Iterator[dict[str, Any]]:
        records = rows.select(["row_id", "media", "messages", "sampling", "error"]).to_pylist()
        for row, columns in zip(records, self._prompter.columns_of(rows), strict=True):
            try:
                yield {"task": self._name} | ({} if row["error"] else self._request(row, columns))
            except RowError as error:
                yield {"task": self._name, "error": error.as_record()}

    def _request(self, row: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
        media = row["media"]
        messages = self._prompter.conversation(columns, (item["kind"] for item in media), row["messages"])
        tokens, tokens_key = self._tokenise(json.dumps(messages))
        media_tokens = sum(self._media_tokens(item["kind"], item["width"], item["height"]) for item in media)
        length = len(tokens) - len(media) + media_tokens
        room = self._recipe.context_length - length
        choices = self._recipe.choices.get(self._name)
        least = max(map(len, choices)) if choices else 1
        if room < least:
            raise RowError(
                "prompt_too_long",
                f"The prompt takes {length} tokens ({length - media_tokens} of text and {media_tokens} of "
                f"media), which leaves no room for an answer in the context of {self._recipe.context_length}.",
            )
        sampling = Sampling(least) if choices else row_sampling(self._task, row["sampling"], row["row_id"])
        max_tokens = min(sampling.max_tokens, room)
        described = self._describe(sampling, max_tokens)
        media_set = hash_bytes("".join(item["key"] for item in media).encode())
        key = hash_bytes(f"{self._task_key}{tokens_key}{media_set}{described}".encode())
        return {
            "key": key,
            "media_set": media_set if media else key,
            "tokens": tokens,
            "sampling": described,
            "prompt_tokens": length,
            "max_tokens": max_tokens,
        }

    def _tokenise_json(self, messages: str) -> tuple[tuple[int, ...], str]:
        tokens = self._recipe.family.encode_chat(json.loads(messages))
        return tokens, hash_bytes(array("i", tokens).tobytes())

    def _count_media_tokens(self, kind: MediaKind, width: int, height: int) -> int:
        return len(self._recipe.family.layout(MediaInfo("", kind, width, height)).token_ids)

    @staticmethod
    def _describe_sampling(sampling: Sampling, max_tokens: int) -> str:
        """Defaults are left out, so that a setting added later leaves stored keys as they are."""
        defaults = asdict(Sampling(0))
        values = asdict(sampling) | {"max_tokens": max_tokens}
        return json.dumps({name: value for name, value in values.items() if value != defaults[name]}, sort_keys=True)
