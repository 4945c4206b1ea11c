"""One attempt at one task, for scanned rows: tokens, sampling settings and the key that an answer is stored under."""

import json
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import pyarrow as pa

from pipeline.config.task import TaskConfig
from pipeline.errors import RowError
from pipeline.io import tables
from pipeline.io.keys import hash_bytes, hash_values
from pipeline.io.schemas import REQUESTS
from pipeline.media.frame_pairs import FramePair, paired_infos, paired_tokens
from pipeline.models.base import Family
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import SLOT, MediaInfo, MediaKind, Message, Sampling
from pipeline.tasks.coordinates import transform_of
from pipeline.tasks.earlier import EarlierAnswers, NotYetKnown, SkipRow
from pipeline.tasks.prompts import MEDIA_INFO, text_of
from pipeline.tasks.task import Task

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "repetition_penalty")
_PIECE = 1 << 16  # characters
_MOST_TOKENS_A_CHARACTER = 4


def row_sampling(task: TaskConfig, own: str | None, row_id: str, sample: int = 0, attempt: int = 0) -> Sampling:
    """`own` is the settings that came with the row's conversation, as JSON."""
    values = {name: getattr(task, name) for name in _SAMPLING}
    if own and task.prompt is None:
        values |= json.loads(own)
    if attempt and task.retry:
        values |= task.retry[attempt - 1].changes
    values["stop"] = tuple(values["stop"])
    if not values["temperature"]:
        return Sampling(values["max_tokens"], stop=values["stop"], repetition_penalty=values["repetition_penalty"])
    values["seed"] = int(hash_values(values["seed"], row_id, attempt * task.n + sample)[:15], 16)
    return Sampling(**values)


class TaskRequests:
    def __init__(self, task: Task, resolved: ResolvedJob, attempt: int) -> None:
        self._task, self._attempt = task, attempt
        self._resolved = resolved
        self._context = resolved.context_length
        self._task_key = resolved.task_key(task)
        self._prompter = task.prompter()
        self._examples = [vars(info) for info in task.example_media]
        self._tokenise = lru_cache(1024)(self._tokenise_json)
        self._media_tokens = lru_cache(4096)(self._count_media_tokens)
        self._describe = lru_cache(1024)(self._describe_sampling)

    def build(self, rows: pa.Table, sample: int, earlier: Iterable[EarlierAnswers]) -> pa.Table:
        requests = pa.Table.from_pylist(list(self._requests(rows, sample, earlier)), REQUESTS)
        for name in ("place",) if self._examples else ("place", "media"):
            requests = tables.with_column(requests, name, rows[name])
        return tables.with_column(requests, "error", tables.first_valid(rows["error"], requests["error"])).cast(
            REQUESTS
        )

    def _requests(self, rows: pa.Table, sample: int, earlier: Iterable[EarlierAnswers]) -> Iterator[dict[str, Any]]:
        measures = [MEDIA_INFO] if self._task.config.coordinates and MEDIA_INFO in rows.column_names else []
        records = rows.select(["row_id", "media", "messages", "sampling", "error", *measures]).to_pylist()
        for row, columns in zip(records, self._prompter.columns_of(rows, earlier), strict=True):
            try:
                yield {"task": self._task.name} | ({} if row["error"] else self._request(row, columns, sample))
            except RowError as error:
                yield {"task": self._task.name, "error": error.as_record()}
            except SkipRow:
                yield {"task": self._task.name}
            except NotYetKnown:
                yield {}

    def _request(self, row: dict[str, Any], columns: dict[str, Any], sample: int) -> dict[str, Any]:
        media = self._examples + row["media"]
        unpaired = [MediaInfo(**item) for item in media] if self._resolved.job.media.video else []
        shown = list(map(vars, paired_infos(self._task.family, unpaired))) or media
        if self._task.has_prompt:
            request = self._prompt(row, columns, sample, shown, unpaired)
        else:
            request = self._media_alone(columns, shown)
        media_set = hash_bytes("".join(item["key"] for item in shown).encode())
        key = hash_bytes(f"{request['question']}{media_set}".encode())
        request.update(key=key, media_set=media_set if media else key, media=media if self._examples else None)
        if coordinates := self._task.config.coordinates:
            corner, request["transform"] = transform_of(coordinates, self._task.family, row)
            request["question"] = hash_values(request["question"], corner)  # a near copy must count in the same units
        return request

    def _media_alone(self, columns: Mapping[str, Any], media: list[dict[str, Any]]) -> dict[str, Any]:
        self._prompter.check_condition(columns)
        if not media:
            raise RowError("no_media", f"The row holds no media for task {self._task.name!r} to embed.")
        for item in media:
            if item["kind"] not in self._task.family.kinds:
                raise RowError("unsupported_media", f"{self._task.family.config.name} takes no {item['kind']}.")
            self._media_tokens(item["kind"], item["width"], item["height"])
        return {"question": self._task_key, "tokens": (SLOT,) * len(media), "prompt_tokens": 0, "max_tokens": 0}

    def _prompt(
        self,
        row: dict[str, Any],
        columns: dict[str, Any],
        sample: int,
        media: list[dict[str, Any]],
        unpaired: list[MediaInfo],
    ) -> dict[str, Any]:
        task = self._task
        messages = self._prompter.conversation(columns, (item["kind"] for item in row["media"]), row["messages"])
        least = task.answer_room
        if task.uses_sampling:
            sampling = row_sampling(task.config, row["sampling"], row["row_id"], sample, self._attempt)
        else:
            sampling = Sampling(least)
        tokens, tokens_key = self._tokenise(json.dumps(messages), task.family_for(sampling.max_tokens))
        tokens = paired_tokens(task.family, unpaired, tokens)
        media_tokens = sum(
            self._media_tokens(item["kind"], item["width"], item["height"], item.get("seconds")) for item in media
        )
        length = len(tokens) - len(media) + media_tokens
        room = self._context - (len(tokens) if task.family.was_generic else length)  # it goes into the key
        if room < least:
            raise RowError(
                "prompt_too_long",
                f"The prompt takes {length} tokens ({length - media_tokens} of text and {media_tokens} of "
                f"media), which leaves no room for an answer in the context of {self._context}.",
            )
        max_tokens = max(least, min(sampling.max_tokens, room))
        described = self._describe(sampling, max_tokens)
        return {
            "question": hash_bytes(f"{self._task_key}{tokens_key}{described}".encode()),
            "tokens": tokens,
            "sampling": described,
            "prompt_tokens": length,
            "max_tokens": max_tokens,
        }

    def _tokenise_json(self, conversation: str, family: Family) -> tuple[tuple[int, ...], str]:
        messages = json.loads(conversation)
        if len(conversation) > _PIECE:
            self._refuse_long(messages, family)
        tokens = family.encode_chat(messages)
        return tokens[: len(tokens) - self._task.overlap], hash_bytes(array("i", tokens).tobytes())

    def _refuse_long(self, messages: list[Message], family: Family) -> None:
        """Count piece by piece, since a tokenizer takes over a hundred bytes of memory for each byte of text."""
        text = "".join(map(text_of, messages)).encode(errors="replace").decode()
        if len(text) * _MOST_TOKENS_A_CHARACTER <= self._context:
            return
        tokens = 0
        for start in range(0, len(text), _PIECE):
            tokens += len(family.tokenizer.encode_plain(text[start : start + _PIECE]))
            if tokens > 2 * self._context:  # far more than cutting the text, or a template that trims it, explains
                raise RowError(
                    "prompt_too_long",
                    f"The prompt's {len(text):,} characters take far more than the context of {self._context} tokens.",
                )

    def _count_media_tokens(self, kind: MediaKind, width: int, height: int, seconds: float | None = None) -> int:
        shape = "", kind, width, height
        info = MediaInfo(*shape) if seconds is None else FramePair(*shape, seconds=seconds)
        return len(self._resolved.family.layout(info).token_ids)

    @staticmethod
    def _describe_sampling(sampling: Sampling, max_tokens: int) -> str:
        """Defaults are left out, so that a setting added later leaves stored keys as they are."""
        defaults = asdict(Sampling(0))
        values = asdict(sampling) | {"max_tokens": max_tokens}
        return json.dumps({name: value for name, value in values.items() if value != defaults[name]}, sort_keys=True)
