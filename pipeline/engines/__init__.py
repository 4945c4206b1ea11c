"""Language-model engines. Nothing heavy is imported until one starts."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from pipeline.config.engine import BACKENDS, NO_ENGINE
from pipeline.engines.base import Engine, EngineSpec
from pipeline.errors import ConfigError

if TYPE_CHECKING:
    from pipeline.models.base import Family

__all__ = ["Engine", "EngineSpec", "engine_class", "open_engine"]


def engine_class(backend: str) -> type[Engine]:
    """The class behind `vllm`, `transformers` or `module:Class`."""
    try:
        found = pkgutil.resolve_name(
            (BACKENDS | {NO_ENGINE: "pipeline.engines.no_engine:NoEngine"}).get(backend, backend)
        )
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"engine.backend {backend!r} cannot be imported: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, Engine)):
        raise ConfigError(f"engine.backend {backend!r} is not a subclass of pipeline.engines.Engine.")
    return found


def open_engine(family: Family, spec: EngineSpec) -> Engine:
    """An engine whose settings are checked and whose weights are not yet loaded."""
    chosen = engine_class(spec.backend)
    chosen.check(family, spec)
    return chosen(family, spec)
