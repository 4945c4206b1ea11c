"""The records that pass between stages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np

MediaKind = Literal["image", "audio"]

# Stands for one image or clip in a prompt's token ids, until a family lays it out.
SLOT = -1

# vLLM finds a cached prefix in whole units of this many tokens: its own blocks, or finer ones where there are primers.
BLOCK_UNIT, PRIMED_UNIT = 16, 4

# The `staged` of a few-shot example's media, whose bytes travel with the job.
EXAMPLE = "example"

# {"role": ..., "content": [{"type": "text", "text": ...} | {"type": "image"} | {"type": "audio"}, ...]}
# The n-th media part of a conversation is the row's n-th media. A text part may list, as "markers", the
# [start, end] of special tokens that the job itself spelled; all its other text stays text.
Message = dict[str, Any]


@dataclass(frozen=True)
class Shard:
    """A piece of the input that one task reads, and that becomes one output file."""

    name: str  # unique and stable: the path under the input root, plus the piece or bundle
    format: str
    uri: str
    version: str  # changes whenever the shard's rows may have
    size: int  # bytes
    detail: dict[str, Any] = field(default_factory=dict)  # JSON values that only the format's reader knows


@dataclass(frozen=True)
class MediaInfo:
    """What the plan knows of an image or clip, after normalising."""

    key: str
    kind: MediaKind
    width: int  # pixels, or a clip's samples at 16 kHz
    height: int  # pixels, or 1 for a clip
    digest: str = ""  # hash of the encoded bytes of this copy
    staged: str | None = None  # name of this copy in the staging folder, if its source cannot be read twice
    look: bytes | None = None  # an image's perceptual hash, with dedupe.near; indexes store it by this name


@dataclass(frozen=True)
class Layout:
    """The tokens that replace one SLOT."""

    token_ids: tuple[int, ...]
    embed_token: int  # each occurrence takes the embedding's next token
    grid: tuple[int, ...]  # the family's own description of the shape, such as tile rows and columns

    @property
    def rows(self) -> int:
        """The tokens of the embedding."""
        return self.token_ids.count(self.embed_token)


@dataclass(frozen=True)
class Prepared:
    """One image or clip, resized and cut up for the encoder."""

    kind: MediaKind | Literal["video"]  # the last for a pair of frames
    data: np.ndarray  # uint8; each family documents its shape
    grid: tuple[int, ...]  # as in Layout
    rows: int  # the tokens of its embedding
    enlarged: tuple[int, int] | None = None  # the height and width that the tower has yet to give it


@dataclass(frozen=True)
class MediaInput:
    """One image or clip as an engine takes it."""

    key: str  # embedding key: engines cache under it
    info: MediaInfo
    # Embedded: [tokens, hidden] float32, float16, or bfloat16 bits as uint16.
    # Otherwise decoded media: [height, width, 3] uint8, or [samples] float32 mono at 16 kHz.
    data: np.ndarray
    embedded: bool


@dataclass
class Request:
    key: str
    task: str
    tokens: list[int]  # with one SLOT for each of its item's media
    sampling: str | None  # JSON: a Sampling
    prompt_tokens: int  # with media laid out
    max_tokens: int
    shared: tuple[int, ...] = ()  # the lengths of the prefixes of `tokens` that other requests have too


class Answer(TypedDict, total=False):
    """What is stored for one request: a row of schemas.ANSWERS."""

    key: str
    text: str | None
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    probabilities: list[float]
    reasoning: str
    vectors: list[np.ndarray]  # each [hidden] float32
    error: dict[str, Any]  # as RowError.as_record
    run: str
    time: float


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]  # holds one SLOT for each of `media`
    media: tuple[MediaInput, ...] = ()
    adapter: str | None = None  # a key of EngineSpec.adapters

    def start(self, length: int) -> Prompt:
        """Its first tokens, with their media."""
        token_ids = self.token_ids[:length]
        return Prompt(token_ids, self.media[: token_ids.count(SLOT)], self.adapter)

    def then(self, token_ids: tuple[int, ...]) -> Prompt:
        """With these tokens after it."""
        return Prompt(self.token_ids + token_ids, self.media, self.adapter)


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int = 0  # how many of the likeliest tokens to report at each step
    stop_token: int | None = None  # besides the model's own
    schema: str | None = None  # a JSON Schema that the answer must follow
    repetition_penalty: float = 1.0  # on the logits of the tokens that the prompt or the answer holds; 1 is none
    # In place of `logprobs`: report the written token at each step, and these others, of which there are 128 at most.
    watched: tuple[int, ...] | None = None


@dataclass(frozen=True)
class StateSelection:
    """Which of a prompt's hidden states to return."""

    layers: tuple[int, ...]  # counted from the end: -1 is the last layer, after its norm
    at: str  # "last", "marker" or "all"
    marker: int | None = None

    def positions(self, token_ids: Sequence[int]) -> list[int]:
        if self.at == "last":
            return [len(token_ids) - 1]
        return [at for at, token in enumerate(token_ids) if self.at == "all" or token == self.marker]


Tap = StateSelection  # its name in the first release, which engines of other packages may use


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: tuple[int, ...]
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int  # with media laid out
    logprobs: tuple[dict[int, float], ...] = ()
