"""An encoder and an engine in Ray actors that stay, for a session. All else runs in the caller's process."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from pipeline.engines import engine_class
from pipeline.engines.base import EngineSpec
from pipeline.errors import MmpipeError
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.runtime import cluster
from pipeline.runtime.host import Host
from pipeline.runtime.inference import encoder_options, engine_options, engine_spec
from pipeline.runtime.placement import Placement
from pipeline.stages.encode import Encoder
from pipeline.stages.generate import Generator
from pipeline.stages.group import Work
from pipeline.stages.ledger import Ledger
from pipeline.stages.load import Fetcher, Preparer
from pipeline.stages.parcels import Parcel
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import StateFolder

_PARCELS = 16  # in flight
_CONTEXT, _MEDIA = 8192, 8  # room for later prompts, so that few of them restart the engine
_CLOSE_SECONDS = 10.0
_hosts: "weakref.WeakSet[WarmHost]" = weakref.WeakSet()


def unload_all(but: "WarmHost | None" = None) -> None:
    """A cell that runs twice would otherwise wait for the GPUs that its first run holds."""
    for host in list(_hosts):
        if host is not but:
            host.unload()


class _EncoderActor:
    def load(self, recipe: Recipe, placement: Placement) -> None:
        assert placement.encoders
        self._encoder = Encoder(recipe, placement.device, placement.encoders.memory)

    def encode(self, parcel: Parcel) -> Parcel:
        return self._encoder(parcel)

    def close(self) -> None:
        self._encoder.close()


class _EngineActor:
    """It is its own answer store: the session's folder may be on another machine."""

    def load(self, recipe: Recipe, spec: EngineSpec) -> None:
        self._answers: list[pa.Table] = []
        capacity = engine_class(spec.backend).capacity(spec)
        self._generator = Generator(recipe, spec, self._answers.append, "", capacity, Ledger().call)

    def use(self, recipe: Recipe, run: str) -> None:
        self._generator.use(recipe, run)

    def answer(self, parcel: Parcel) -> tuple[Parcel, list[pa.Table]]:
        done = self._generator(parcel)
        self._generator.flush()
        answers = []
        with suppress(IndexError):  # other threads take some too
            while True:
                answers.append(self._answers.pop())
        return done, answers

    def close(self) -> None:
        self._generator.close()


class WarmHost(Host):
    def __init__(self) -> None:
        self._ray = ExitStack()
        self._actors: dict[str, Any] = {}
        self._placement: Placement | None = None
        self._spec: EngineSpec | None = None
        _hosts.add(self)

    def join(self, recipe: Recipe, state: StateFolder, stack: ExitStack) -> None:
        if not ray.is_initialized():  # whoever started it may have stopped it since
            self.close()
            self._ray.enter_context(cluster.connected())
        cluster.wait_for_worker(recipe.job.run.gpu_wait_seconds)

    def place(self, recipe: Recipe, say: Callable[[str], None]) -> Placement:
        if self._placement and self._placement.encoders and recipe.job.only_embeds:
            return self._placement
        lines: list[str] = []
        placement = super().place(recipe, lines.append)
        if placement != self._placement:
            say("\n".join(lines))
        return placement

    def infer(
        self,
        recipe: Recipe,
        state: StateFolder,
        run: str,
        placement: Placement,
        work: Sequence[tuple[Shard, Work]],
        report: Callable[[Parcel], None],
    ) -> None:
        try:
            spec = self._load(recipe, placement, engine_spec(recipe, placement, [part for _, part in work]))
            self._answer(recipe, state, run, spec, work, report)
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError as error:
            raise MmpipeError("The session's encoder or engine died; the next call loads it again.") from error

    def unload(self, names: Sequence[str] = ("encoder", "engine"), gently: bool = False) -> None:
        actors = [self._actors.pop(name) for name in names if name in self._actors]
        if not self._actors:
            self._placement = None
        if ray.is_initialized():
            with suppress(RayError):
                ray.get([actor.close.remote() for actor in actors if gently], timeout=_CLOSE_SECONDS)
            for actor in actors:
                with suppress(RayError, ValueError):  # it may belong to a Ray that has since been stopped
                    ray.kill(actor)

    def close(self) -> None:
        self.unload(gently=True)
        self._ray.close()

    def _load(self, recipe: Recipe, placement: Placement, spec: EngineSpec) -> EngineSpec:
        unload_all(but=self)
        before = self._placement
        if before and (before.encoders, before.device) != (placement.encoders, placement.device):
            self.unload(gently=True)
        if self._spec and not (recipe.job.only_embeds or _serves(self._spec, spec)):
            self.unload(["engine"], gently=True)
        self._placement, loading = placement, []
        if placement.device == "gpu" and not self._actors:
            cluster.wait_for_gpus(placement, recipe.job.run.gpu_wait_seconds)
        if placement.encoders and "encoder" not in self._actors:
            options = encoder_options(placement.encoders)
            loading.append(self._start("encoder", _EncoderActor, options).load.remote(recipe, placement))
        if "engine" not in self._actors or self._spec is None:
            self._spec = _with_room(recipe, spec)
            actor = self._start("engine", _EngineActor, engine_options(placement))
            loading.append(actor.load.remote(recipe, self._spec))
        ray.get(loading)
        return self._spec

    def _start(self, name: str, actor: type, options: dict[str, Any]) -> Any:
        self._actors[name] = ray.remote(actor).options(num_cpus=0, max_concurrency=_PARCELS + 1, **options).remote()
        return self._actors[name]

    def _answer(
        self,
        recipe: Recipe,
        state: StateFolder,
        run: str,
        spec: EngineSpec,
        work: Sequence[tuple[Shard, Work]],
        report: Callable[[Parcel], None],
    ) -> None:
        encoder, engine = self._actors.get("encoder"), self._actors["engine"]
        ray.get(engine.use.remote(recipe, run))
        fetch = Fetcher(recipe, state, max(1, engine_class(spec.backend).capacity(spec) // 4))
        prepare, store = Preparer(recipe, spec.embedded), AnswerStore(state.answers)
        pending: list[Any] = []

        def collect(most: int) -> None:
            while len(pending) > most:
                [done], pending[:] = ray.wait(pending)
                parcel, answers = ray.get(done)
                if answers:
                    store.add(pa.concat_tables(answers))
                report(parcel)

        for shard, part in work:
            for parcel in map(prepare, fetch((shard, str(part.uri)))):
                pending.append(engine.answer.remote(encoder.encode.remote(parcel) if encoder else parcel))
                collect(_PARCELS - 1)
        collect(0)


def _with_room(recipe: Recipe, spec: EngineSpec) -> EngineSpec:
    context = min(max(2 * spec.context_length, _CONTEXT), recipe.context_length)
    guided = spec.guided or bool(recipe.family.checkpoint.file("tokenizer.json"))
    media = max(spec.max_media, _MEDIA)
    return replace(spec, context_length=context, max_media=media, max_media_tokens=context, guided=guided)


def _serves(loaded: EngineSpec, wanted: EngineSpec) -> bool:
    if loaded.backend == "vllm" and (wanted.guided > loaded.guided or wanted.tapped_layers != loaded.tapped_layers):
        return False
    same = all(getattr(loaded, name) == getattr(wanted, name) for name in ("backend", "embedded", "adapters"))
    return same and loaded.context_length >= wanted.context_length and loaded.max_media >= wanted.max_media
