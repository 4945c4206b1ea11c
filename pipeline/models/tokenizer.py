"""A checkpoint's tokenizer, with markers (the tokens that only a template may write) apart from text."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from itertools import groupby, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.models.checkpoint import Checkpoint


class Tokenizer(ABC):
    size: int
    markers: dict[str, int]
    opening: tuple[int, ...] = ()  # what the tokenizer puts before every text

    def marker(self, spelling: str) -> int:
        if spelling not in self.markers:
            raise ConfigError(f"The model's tokenizer lacks the token {spelling}.")
        return self.markers[spelling]

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Spelled-out markers become their tokens."""

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Spelled-out markers stay text."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are left out."""

    @abstractmethod
    def for_guidance(self, size: int, stop_tokens: list[int]) -> Any:
        """The vocabulary as llguidance takes it."""


class JsonTokenizer(Tokenizer):
    def __init__(self, checkpoint: Checkpoint) -> None:
        import tokenizers

        path = checkpoint.file("tokenizer.json")
        try:
            self._full = full = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ConfigError(f"tokenizer.json of {checkpoint.name} cannot be read: {error}") from error
        full.no_truncation()
        full.no_padding()
        settings = checkpoint.read_json("tokenizer_config.json")
        if (checkpoint.config.get("model_type"), settings.get("tokenizer_class")) == ("idefics3", "GPT2Tokenizer"):
            # Transformers, and so vLLM, rebuilds this one without the file's rule that splits off digits.
            full.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
        declared = settings.get("added_tokens_decoder", {})
        for _, token in sorted(declared.items(), key=lambda item: int(item[0])):
            if full.token_to_id(token["content"]) is None:
                full.add_tokens([tokenizers.AddedToken(**token)])
        self.size = full.get_vocab_size()
        self.markers = _markers(full.get_added_tokens_decoder())
        sample = full.encode("a")
        self.opening = tuple(sample.ids[: sample.special_tokens_mask.index(0)])

        self._plain = tokenizers.Tokenizer(full.model)
        self._plain.normalizer = full.normalizer
        self._plain.pre_tokenizer = full.pre_tokenizer

    def encode(self, text: str) -> list[int]:
        return self._full.encode(text, add_special_tokens=False).ids

    def encode_plain(self, text: str) -> list[int]:
        return self._plain.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._full.decode(list(ids), skip_special_tokens=True)

    def for_guidance(self, size: int, stop_tokens: list[int]) -> Any:
        from llguidance import LLTokenizer

        return LLTokenizer(self._full.to_str(), n_vocab=size, eos_token=stop_tokens)


class CodeTokenizer(Tokenizer):
    """For a checkpoint without tokenizer.json. This loads transformers, and with it torch."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer, PreTrainedConfig

        try:
            # A blank config keeps transformers from importing the checkpoint's model code too.
            self._inner = AutoTokenizer.from_pretrained(
                checkpoint.folder(weights=False),
                trust_remote_code=trust_remote_code,
                config=PreTrainedConfig(),
            )
        except Exception as error:  # the checkpoint's own code may raise anything
            raise ConfigError(f"The tokenizer of {checkpoint.name} cannot be loaded: {error}") from error
        self.size = len(self._inner)
        self.markers = _markers(self._inner.added_tokens_decoder)
        # Tiktoken wrappers hold reserved tokens that transformers is never told of.
        self.markers |= getattr(self._inner, "special_tokens", {})
        self._marker_ids = set(self.markers.values())
        self._adds_tokens = self._inner.num_special_tokens_to_add() > 0
        self._spelled = marker_pattern(self.markers)

    def encode(self, text: str) -> list[int]:
        if self._adds_tokens:
            return self._inner.encode(text, add_special_tokens=False)
        return self._inner.encode(text)  # any argument sends Kimi's tokenizer down a slow path that logs

    def encode_plain(self, text: str) -> list[int]:
        # No switch for this is common to all such tokenizers, so cut each marker after its first character.
        cuts = [0, *(match.start() + 1 for match in self._spelled.finditer(text)), len(text)]
        return [token for start, end in pairwise(cuts) for token in self.encode(text[start:end])]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode([token for token in ids if token not in self._marker_ids])

    def for_guidance(self, size: int, stop_tokens: list[int]) -> Any:
        from llguidance import hf, tiktoken

        if encoding := getattr(self._inner, "model", None):
            return tiktoken.lltokenizer_from_encoding(encoding, n_vocab=size, eos_token=stop_tokens)
        return hf.from_tokenizer(self._inner, size, stop_tokens)


def open_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> Tokenizer:
    if needs_transformers(checkpoint, trust_remote_code):
        return CodeTokenizer(checkpoint, trust_remote_code)
    return JsonTokenizer(checkpoint)


def needs_transformers(checkpoint: Checkpoint, trust_remote_code: bool) -> bool:
    """Raises ConfigError if the checkpoint has no tokenizer that may be used."""
    if checkpoint.file("tokenizer.json"):
        return False
    if not checkpoint.file("tokenizer_config.json"):
        raise ConfigError(f"model.name {checkpoint.name!r} holds no tokenizer.")
    if checkpoint.read_json("tokenizer_config.json").get("auto_map") and not trust_remote_code:
        raise ConfigError(
            f"The tokenizer of {checkpoint.name} is Python code in the checkpoint: "
            "read it, then set model.trust_remote_code to true."
        )
    return True


def marker_pattern(markers: dict[str, int]) -> re.Pattern[str]:
    """Matches the longest marker, as one group."""
    return re.compile(f"({_alternatives(sorted(markers)) if markers else '(?!)'})")


def _alternatives(words: list[str]) -> str:
    """Branches share their prefixes: a flat list of a thousand markers is tried one by one."""
    branches = [
        re.escape(first) + _alternatives([word[1:] for word in group])
        for first, group in groupby(filter(None, words), key=itemgetter(0))
    ]
    branches += [""] * ("" in words)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _markers(added: dict[int, Any]) -> dict[str, int]:
    # Added words and runs of white space are ordinary vocabulary.
    return {
        token.content: number
        for number, token in added.items()
        if token.special or not re.fullmatch(r"[\w\s▁]+", token.content)
    }
