"""What a model family provides. Importing this, or planning with a family, loads no torch."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pipeline.config.model import SIZE_SETTINGS
from pipeline.errors import ConfigError, RowError
from pipeline.io.keys import hash_values
from pipeline.models.adapter import Adapter
from pipeline.models.chat import Chat, TemplateChat, named_tokens, turn
from pipeline.models.thought import Thought
from pipeline.models.tokenizer import Tokenizer, open_tokenizer
from pipeline.records import SLOT

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    import torch

    from pipeline.config.model import ModelConfig
    from pipeline.models.checkpoint import Checkpoint
    from pipeline.models.towers.base import Tower
    from pipeline.records import Layout, MediaInfo, MediaKind, Message, Prepared

DEFAULT_MAX_PIXELS = 1024 * 1024

# A worker unpickles a family for every task, and a large tokenizer takes a second to load.
_loaded: dict[str, tuple[Tokenizer, Chat]] = {}
_LOADED_LIMIT = 6


class Family(ABC):
    """Small when pickled: it travels to every worker, and loads its tokenizer there on first use."""

    name: str
    has_tower: bool = True  # False for models that only stock vLLM can encode for
    # True for models that once ran as generic ones. Only the engine counts their media against the context, so
    # that their stored answers hold.
    was_generic: ClassVar[bool] = False
    patches_per_row: int = 4  # the encoder's patches for one token of an embedding; it sizes the queues
    size_settings: ClassVar[tuple[str, ...]] = ()  # those of SIZE_SETTINGS that the family honours
    pairs_frames: ClassVar[bool] = False  # it takes a clip as a video, in FramePairs, and not as so many pictures
    takes_lora: ClassVar[bool] = True
    takes_pipeline_stages: ClassVar[bool] = True
    has_vllm_cpu_kernels: ClassVar[bool] = True
    needs_bfloat16_on_cpu: bool = False

    image_mean: tuple[float, ...]  # for pixels scaled to 0..1
    image_std: tuple[float, ...]
    media_tokens: dict[MediaKind, int]  # the token that the chat writes for each kind of media part

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        self.checkpoint = checkpoint
        self.config = config
        for setting in SIZE_SETTINGS:
            if getattr(config, setting) is not None and setting not in self.size_settings:
                instead = " and ".join(f"model.{name}" for name in self.size_settings)
                raise ConfigError(
                    f"model.{setting} does not apply to {config.name}: "
                    f"size its images with {instead or 'engine.args.mm_processor_kwargs'}."
                )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_text"}

    # What each family writes

    @property
    @abstractmethod
    def preprocessing(self) -> dict[str, Any]:
        """Every resolved setting that changes an embedding, as JSON values. It goes into the keys."""

    @abstractmethod
    def layout(self, info: MediaInfo) -> Layout:
        """The tokens for one SLOT. Raises RowError for media that the model cannot take."""

    @abstractmethod
    def prepare(self, media: np.ndarray, info: MediaInfo) -> Prepared:
        """Resize and cut up decoded media, on the CPU.

        The grid follows from `info` alone: a picture may have been decoded at another size, near `input_size`.
        """

    def input_size(self, info: MediaInfo) -> tuple[int, int]:
        """The width and height to which `prepare` resizes a picture, before it pads or cuts it up.

        It may be larger than the picture, or of another shape. It is the picture's own size if that is not known.
        """
        return info.width, info.height

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        """The arguments under which the stock processor lays media out as `layout` does."""
        return {}

    @property
    def picture_markers(self) -> tuple[int, ...]:
        """The tokens before and after a picture in the chat template, if the family pairs frames."""
        return ()

    def video_kwargs(self, frames: int) -> dict[str, Any]:
        """The same for the stock video processor, on an even number of frames, if the family pairs them."""
        return {}

    def fit_for_stock(self, media: np.ndarray, info: MediaInfo) -> np.ndarray:
        """Media at the size of `info`, resized only where the stock processor would refuse it or miss our limits."""
        return media

    def load_tower(self, device: torch.device, dtype: torch.dtype) -> Tower:
        """Load the encoder and projector, and no other weights, from tower.py beside the family's module."""
        package = type(self).__module__.rpartition(".")[0]
        return import_module(f"{package}.tower").load(self, device, dtype)

    def open_chat(self, tokenizer: Tokenizer) -> Chat:
        return TemplateChat(self.checkpoint, tokenizer, self.config.chat_template_kwargs)

    def sharded_sizes(self) -> list[int]:
        """The sizes that tensor parallelism must divide."""
        names = ("num_attention_heads", "intermediate_size")
        return [size for name in names if isinstance(size := self.text_config.get(name), int)]

    def key_value_heads(self) -> list[int]:
        """Head counts that the ranks must divide, or be a multiple of."""
        return [self.text_config.get("num_key_value_heads") or 1]

    def vllm_arguments(self, device: Literal["cpu", "gpu"]) -> dict[str, Any]:
        """What vLLM must be told to run this model rightly. The user's engine.args win over it."""
        if device == "cpu" and "kv_lora_rank" in self.text_config:
            # The CPU's rotary kernel takes heads to be contiguous, and those of latent attention are not.
            return {"compilation_config": {"custom_ops": ["-rotary_embedding"]}}
        return {}

    # The checkpoint's facts

    @property
    def text_config(self) -> dict[str, Any]:
        config = self.checkpoint.config
        return config.get("text_config") or config.get("llm_config") or config

    @property
    def states_context(self) -> bool:
        """Whether `context_length` can be read without transformers."""
        return True

    @property
    def context_length(self) -> int:
        return self.text_config["max_position_embeddings"]

    @property
    def hidden_size(self) -> int:
        return self.text_config["hidden_size"]

    @property
    def stock_by_default(self) -> bool:
        """A job from a model's generic days may rely on vLLM's encoder. It cannot have set a picture size."""
        return self.was_generic and not any(getattr(self.config, setting) for setting in self.size_settings)

    @property
    def embedding_width(self) -> int:
        """The values for each token of an embedding. Any beyond `hidden_size` go into later layers of the model."""
        return self.hidden_size

    @property
    def vocab_size(self) -> int:
        return self.text_config["vocab_size"]

    @property
    def state_bytes(self) -> int:
        """What linear-attention layers hold for each running request, however short. Other layers hold none."""
        text = self.text_config
        if "linear_num_value_heads" not in text:
            return 0
        kinds = text.get("layer_types") or ["linear_attention"] * text["num_hidden_layers"]
        head = text["linear_key_head_dim"] * text["linear_value_head_dim"]
        return 4 * head * text["linear_num_value_heads"] * kinds.count("linear_attention")

    @property
    def kinds(self) -> tuple[MediaKind, ...]:
        return tuple(self.media_tokens)

    @property
    def precision(self) -> str:
        """The declared dtype. It goes into the keys, so it does not follow the hardware."""
        if self.config.dtype != "auto":
            return self.config.dtype
        configs = (self.checkpoint.config, self.text_config)
        declared = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
        return next(filter(None, declared), "bfloat16")

    def resolve_dtype(self, device: Literal["cpu", "gpu"]) -> str:
        if device == "gpu" or self.config.dtype != "auto":
            return self.precision
        if self.needs_bfloat16_on_cpu or (self.precision == "bfloat16" and cpu_has_bfloat16()):
            return "bfloat16"
        return "float32"

    def processor_settings(self, part: str = "image_processor") -> dict[str, Any]:
        """One part of the processor's configuration, from either of the places where publishers keep it."""
        settings = self.checkpoint.read_json("processor_config.json").get(part)
        settings = settings or self.checkpoint.read_json("preprocessor_config.json")
        return {name: value for name, value in settings.items() if value is not None}

    def check_parallel(self, tensor: int, pipeline: int) -> None:
        sizes, heads = self.sharded_sizes(), self.key_value_heads()
        possible = [
            ranks
            for ranks in range(1, min(sizes, default=tensor) + 1)
            if all(size % ranks == 0 for size in sizes)
            and all(count % ranks == 0 or ranks % count == 0 for count in heads)
        ]
        if tensor not in possible:
            raise ConfigError(
                f"engine.tensor_parallel is {tensor}, but {self.config.name} can take only "
                f"{', '.join(map(str, possible))}."
            )
        most = max(1, self.text_config.get("num_hidden_layers", pipeline)) if self.takes_pipeline_stages else 1
        if not 1 <= pipeline <= most:
            raise ConfigError(
                f"engine.pipeline_parallel is {pipeline}, but {self.config.name} can take only "
                f"{f'1 to {most}' if most > 1 else 1}."
            )

    def open_adapter(self, location: str) -> Adapter:
        if not self.takes_lora:
            raise ConfigError(f"{self.config.name} takes no lora: merge the adapter into the checkpoint.")
        adapter = Adapter(location)
        adapter.check_fit(self.config.name, self.text_config)
        return adapter

    # Text

    @cached_property
    def _text(self) -> tuple[Tokenizer, Chat]:
        config = self.config
        key = hash_values(self.name, self.checkpoint.identity, config.trust_remote_code, config.chat_template_kwargs)
        if (loaded := _loaded.get(key)) is None:
            if len(_loaded) >= _LOADED_LIMIT:
                _loaded.clear()
            tokenizer = open_tokenizer(self.checkpoint, config.trust_remote_code)
            loaded = _loaded[key] = tokenizer, self.open_chat(tokenizer)
        return loaded

    @property
    def tokenizer(self) -> Tokenizer:
        return self._text[0]

    @property
    def chat(self) -> Chat:
        return self._text[1]

    def marker(self, spelling: str) -> int:
        return self.tokenizer.marker(spelling)

    @cached_property
    def stop_token_ids(self) -> tuple[int, ...]:
        """Those that the checkpoint declares, and the one with which its chat ends an answer."""
        ends = set(self.declared_stop_token_ids)
        with contextlib.suppress(RowError):  # a template may take no assistant's turn
            ends |= {end} if (end := self.chat.end_of_answer()) is not None else set()
        return tuple(sorted(ends))

    @cached_property
    def declared_stop_token_ids(self) -> tuple[int, ...]:
        declared = self.checkpoint.read_json("generation_config.json").get("eos_token_id")
        if declared is None:
            declared = self.checkpoint.config.get("eos_token_id", self.text_config.get("eos_token_id"))
        ids = declared if isinstance(declared, list) else [declared]
        named = self.tokenizer.markers.get(named_tokens(self.checkpoint).get("eos_token", ""))
        return tuple(sorted({token for token in (*ids, named) if token is not None}))

    @cached_property
    def thought(self) -> Thought | None:
        markers = self.tokenizer.markers
        if "<think>" not in markers or "</think>" not in markers:
            return None
        return Thought((markers["<think>"], markers["</think>"]), bridge=tuple(self.tokenizer.encode_plain("\n\n")))

    def with_thinking(self, thinking: bool, setting: str) -> Family:
        if not (variables := self.chat.thinking_variables(thinking)):
            raise ConfigError(f"{setting} cannot be set: the chat template of {self.config.name} has no such switch.")
        family = copy.copy(self)
        family.config = replace(self.config, chat_template_kwargs=self.config.chat_template_kwargs | variables)
        return family

    def without_default_thinking(self) -> Family | None:
        """The family with thinking off, if it thinks although the job has not asked it to."""
        switches = self.chat.thinking_variables(True)
        if not switches or not self.config.chat_template_kwargs.keys().isdisjoint(switches):
            return None
        on, off = (self.with_thinking(thinking, "thinking") for thinking in (True, False))
        asked, thinks, plain = (family.encode_chat([turn("user", "Which?")]) for family in (self, on, off))
        return off if asked == thinks != plain else None

    @property
    def answer_lead(self) -> tuple[int, ...]:
        """The markers that stand between a prompt and its answer's text, such as the end of an empty thought."""
        lead = tuple(self.chat.encode_answer(""))
        return () if set(lead).isdisjoint(self.tokenizer.markers.values()) else lead

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def encode_chat(self, messages: Sequence[Message]) -> tuple[int, ...]:
        """Token ids up to the start of the answer, with one SLOT a media part. Text stays text."""
        expected = []
        for message in messages:
            _check_text(message["role"])
            for part in message["content"]:
                if part["type"] == "text":
                    _check_text(part["text"])
                elif part["type"] in self.media_tokens:
                    expected.append(self.media_tokens[part["type"]])
                else:
                    raise RowError("unsupported_media", f"{self.config.name} takes no {part['type']}.")
        ids = self.chat.encode(messages)
        if not expected:
            return tuple(ids)
        placeholders = self.media_tokens.values()
        places = [place for place, token in enumerate(ids) if token in placeholders]
        if [ids[place] for place in places] != expected:
            raise RowError(
                "bad_prompt",
                f"The model's chat template placed {len(places)} of {len(expected)} media: "
                "some templates take media only in a user's turn.",
            )
        for place in places:
            ids[place] = SLOT
        return tuple(ids)

    def encode_choices(self, choices: Sequence[str]) -> list[tuple[int, ...]]:
        """Each choice's tokens as the start of an answer. None is a prefix of another."""
        encoded = [tuple(self.chat.encode_answer(choice)) for choice in choices]
        spelled: dict[tuple[int, ...], str] = {}
        for choice, ids in zip(choices, encoded, strict=True):
            if ids in spelled:
                raise ConfigError(f"The choices {spelled[ids]!r} and {choice!r} are the same text to the tokenizer.")
            spelled[ids] = choice
        end = self.chat.end_of_answer()
        closing = (self.stop_token_ids[0] if end is None else end,)
        openings = {ids for ids, following in pairwise(sorted(encoded)) if following[: len(ids)] == ids}
        return [ids + closing if ids in openings else ids for ids in encoded]

    def placeholder(self, kind: MediaKind | Literal["video"]) -> tuple[int, ...]:
        """What stock vLLM expects in place of one SLOT."""
        return (self.checkpoint.config["video_token_id"] if kind == "video" else self.media_tokens[kind],)

    def expand(
        self, token_ids: Sequence[int], infos: Sequence[MediaInfo]
    ) -> tuple[list[int], list[tuple[int, Layout]]]:
        """Lay out each SLOT. Returns the ids, and each layout with the offset where it starts."""
        if token_ids.count(SLOT) != len(infos):
            raise RowError("bad_prompt", f"The prompt has {token_ids.count(SLOT)} slots for {len(infos)} media.")
        ids: list[int] = []
        spans = []
        start = 0
        for info in infos:
            slot = token_ids.index(SLOT, start)
            ids += token_ids[start:slot]
            layout = self.layout(info)
            spans.append((len(ids), layout))
            ids += layout.token_ids
            start = slot + 1
        ids += token_ids[start:]
        return ids, spans


def cpu_has_bfloat16() -> bool:
    with contextlib.suppress(OSError):
        return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def _check_text(text: str) -> None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError("bad_prompt", f"The prompt is not valid Unicode at character {error.start}.") from None
