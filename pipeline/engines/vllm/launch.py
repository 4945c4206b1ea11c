"""Starts vLLM's processes, and takes down all that was set up for them."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import pkgutil
import tempfile
import threading
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from pipeline.engines import plugin
from pipeline.engines.startup import one_line
from pipeline.engines.vllm import forking, lora, settings, tuning
from pipeline.engines.vllm.reaper import Reaper
from pipeline.errors import ConfigError, EngineDeadError, MmpipeError

if TYPE_CHECKING:
    from pipeline.engines.base import EngineSpec
    from pipeline.models.base import Family

_PRELOADED = f"{__package__}.preloaded"
_SHUTDOWN_SECONDS = 1  # then they are killed: they hold nothing that must be saved
_starting = threading.Lock()  # the environment belongs to the whole process
_hosted: dict[str, bool] = {}  # vLLM caches an architecture's class: was it ours?


class Launch:
    def __init__(self, family: Family, spec: EngineSpec) -> None:
        self._family = family
        self._spec = spec
        self._held = ExitStack()
        self._closed = False
        self._errors: Path | None = None
        self.adapters: dict[str, Any] = {}  # name to LoRARequest

    def run(self) -> Any:
        """Returns the AsyncLLM. This blocks, and `close` may be called from another thread meanwhile."""
        try:
            with _starting:
                return self._start()
        except MmpipeError:
            self.close()
            raise
        except Exception as error:
            message = f"vLLM failed to start ({self.cause(error)})"
            self.close()
            if self._spec.embedded:
                message += f"; if mmpipe's plugin model is at fault, {settings.WAY_ROUND}"
            raise EngineDeadError(f"{message}.") from error
        finally:
            if self._closed:
                self.close()

    def cause(self, error: BaseException) -> str:
        """The first exception that any of the engine's processes logged, or else this one."""
        logged = self._errors.read_text().splitlines() if self._errors and self._errors.exists() else []
        return logged[0] if logged else one_line(error)

    def close(self) -> None:
        self._closed = True
        self._held.close()

    def _start(self) -> Any:
        family, spec = self._family, self._spec
        for architecture in family.checkpoint.config.get("architectures", ()):
            if _hosted.setdefault(architecture, spec.embedded) != spec.embedded:
                raise ConfigError(f"One process cannot host {architecture} both split and stock.")
        preload(spec)
        fetch = partial(_fetch, family, list(spec.adapters.values()))
        reaper = Reaper()
        self._held.callback(reaper.close)
        group, ranks = None, {}
        if spec.spans_nodes:
            from pipeline.engines.vllm.gpu_group import bundles_by_node, fetch_everywhere

            group = fetch_everywhere(spec.config.gpus, fetch)
            ranks = {"VLLM_RAY_BUNDLE_INDICES": ",".join(map(str, bundles_by_node(group, spec.config.gpus)))}
        folder, *adapter_folders = fetch()
        arguments = lora.engine_arguments(adapter_folders, spec.device) | settings.engine_arguments(family, spec)

        before = dict(os.environ)
        try:
            os.environ.update(self._environment() | ranks)
            config = self._configure(folder, arguments)
            config.parallel_config.placement_group = group  # an engine on one node has no use for its actor's
            from vllm.v1.engine.async_llm import AsyncLLM

            with forking.forked_from_server() if _forks(spec) else nullcontext():
                llm = AsyncLLM.from_vllm_config(config, disable_log_stats=arguments.get("disable_log_stats", False))
        finally:
            changed = {name: before.get(name) for name, value in os.environ.items() if before.get(name) != value}
            self._held.callback(_restore, changed)
        self._held.callback(_shut_down, llm)
        reaper.seal()
        self.adapters = lora.requests(dict(zip(spec.adapters, adapter_folders, strict=True)))
        return llm

    def _environment(self) -> dict[str, str]:
        errors = self._held.enter_context(tempfile.NamedTemporaryFile(prefix="mmpipe-engine-"))  # noqa: SIM115
        self._errors = Path(errors.name)
        request: dict[str, Any] = {"errors": errors.name}
        if self._spec.embedded and (model := settings.plugin_model(self._family)):
            request |= {"architecture": model[0], "model": model[1]}
            request["media_tokens"] = max(1, self._spec.max_media_tokens)
        if self._spec.device == "gpu" and tuning.wants_primers(self._family, self._spec):
            # Reusing a prefix copies its last page. In vLLM's usual layout that is thousands of small pieces.
            os.environ.setdefault("VLLM_KV_CACHE_LAYOUT", "HND")
        return settings.environment(self._spec) | {
            plugin.VARIABLE: json.dumps(request),
            "VLLM_CACHE_ROOT": str(claim_cache(self._held)),
        }

    def _configure(self, folder: str, arguments: dict[str, Any]) -> Any:
        from vllm import AsyncEngineArgs, ModelRegistry
        from vllm.config import PoolerConfig, StructuredOutputsConfig
        from vllm.usage.usage_lib import UsageContext

        for name, kind in (("pooler_config", PoolerConfig), ("structured_outputs_config", StructuredOutputsConfig)):
            if isinstance(arguments.get(name), dict):  # vLLM converts most other mappings itself
                arguments[name] = kind(**arguments[name])
        engine_args = AsyncEngineArgs(model=folder, **arguments)
        if model := plugin.settings().get("model"):
            # This process needs the class anyway. Given its name, vLLM would inspect it in a further one.
            ModelRegistry.register_model(plugin.settings()["architecture"], pkgutil.resolve_name(model))
        # This context gets the large token budget of offline batches.
        config = engine_args.create_engine_config(UsageContext.LLM_CLASS)
        scheduling = config.scheduler_config
        if tuning.wants_primers(self._family, self._spec) and scheduling.scheduler_cls is None:
            scheduling.scheduler_cls = f"{__package__}.primed.{'Async' * bool(scheduling.async_scheduling)}Scheduler"
        return config


def preload(spec: EngineSpec) -> None:
    """Import vLLM here and, at the same time, for its engine core."""
    before = dict(os.environ)
    variables = settings.environment(spec)
    os.environ.update(variables)
    try:
        if _forks(spec):
            forking.start_server(_PRELOADED)
        import_module(_PRELOADED)
    finally:
        _restore({name: before.get(name) for name in variables})


def _forks(spec: EngineSpec) -> bool:
    """The CPU build preloads libraries into its processes, and NUMA binding wraps their program."""
    return spec.device == "gpu" and not spec.spans_nodes and not spec.config.arguments.get("numa_bind")


def claim_cache(held: ExitStack) -> Path:
    """A compile cache that no other live engine on this node writes to. Later engines find it warm."""
    home = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    root = Path(os.environ.get("VLLM_CACHE_ROOT", f"{home}/vllm")).expanduser()
    for slot in itertools.count():
        folder = root / f"mmpipe-{slot}" if slot else root
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context((folder / "mmpipe.lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        except OSError:  # read-only, or a file system without locks
            break
        return folder
    return Path(held.enter_context(tempfile.TemporaryDirectory(prefix="mmpipe-vllm-")))


def _fetch(family: Family, adapters: list[str]) -> list[str]:
    return [str(family.checkpoint.folder()), *(str(family.open_adapter(at).path()) for at in adapters)]


def _shut_down(llm: Any) -> None:
    with suppress(psutil.NoSuchProcess):  # one ended by itself just as vLLM killed it. The reaper ends the others
        llm.shutdown(timeout=_SHUTDOWN_SECONDS)


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
