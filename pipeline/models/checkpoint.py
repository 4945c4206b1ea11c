"""A publisher's checkpoint, read as it is. Each node fetches only the files that it asks for."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError, MmpipeError
from pipeline.models.stores import Store, is_weights, open_store

if TYPE_CHECKING:
    from collections.abc import Iterable

    import torch

_INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.config = self.read_json("config.json")

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Checkpoint:
        return cls(open_store(name, revision, "config.json", "model.name"))

    @property
    def name(self) -> str:
        return self.store.location

    @property
    def identity(self) -> str:
        """The hub commit, or a fingerprint of the files' contents."""
        return self.store.identity

    def file(self, name: str) -> Path | None:
        return self.store.fetch(name) if name in self.store.names else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the checkpoint has no such file."""
        return read_json(self.store, name)

    def folder(self, weights: bool = True) -> Path:
        """A local folder with everything an engine needs, or with all of that but the weights."""
        names = [name for name in self.store.names if not is_weights(name)]
        return self._fetch(names + (self._weight_files() if weights else []))[0].parent

    def tensors(self, prefixes: str | Iterable[str]) -> dict[str, torch.Tensor]:
        """The tensors whose names start with a prefix, under their full names. No others are downloaded."""
        from safetensors import SafetensorError, safe_open

        starts = (prefixes,) if isinstance(prefixes, str) else tuple(prefixes)
        if index := self.read_json(_INDEX).get("weight_map"):
            files = sorted({file for tensor, file in index.items() if tensor.startswith(starts)})
        else:
            files = self._weight_files()
        found: dict[str, torch.Tensor] = {}
        for path in self._fetch(files, starts):
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    found |= {name: file.get_tensor(name) for name in names if name.startswith(starts)}
            except SafetensorError as error:
                raise MmpipeError(f"{path} is not a whole safetensors file: {error}") from error
        return found

    def refuse_partial_weights(self) -> None:
        """A checkpoint with no weights at all can still be planned with."""
        if any(map(is_weights, self.store.names)):
            self._require(self._weight_files())

    def _require(self, names: list[str]) -> None:
        if missing := [name for name in names if name not in self.store.names]:
            raise ConfigError(f"model.name {self.name!r} lacks {missing[0]}, which {_INDEX} lists.")

    def _fetch(self, names: list[str], prefixes: tuple[str, ...] | None = None) -> list[Path]:
        self._require(names)
        return self.store.fetch_all(names, prefixes)

    def _weight_files(self) -> list[str]:
        files = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values()))
        if not files and "model.safetensors" in self.store.names:
            files = ["model.safetensors"]
        files = files or [name for name in self.store.names if is_weights(name)]
        if not files:
            raise ConfigError(f"model.name {self.name!r} holds no weights.")
        return files


def read_json(store: Store, name: str) -> dict[str, Any]:
    if name not in store.names:
        return {}
    try:
        value = json.loads(store.fetch(name).read_bytes())
    except ValueError as error:
        raise ConfigError(f"{name} of {store.location} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ConfigError(f"{name} of {store.location} does not hold a JSON object.")
    return value


def tensor_shapes(path: Path) -> dict[str, list[int]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            names = file.keys()
            return {name: file.get_slice(name).get_shape() for name in names}
    except SafetensorError as error:
        raise ConfigError(f"{path} is not a whole safetensors file: {error}") from error
