"""The GPUs of one chain, held in Ray's placement groups.

A run needs one engine and one encoder in order to go on. Their GPUs are one group, which Ray grants whole or not at
all, so two jobs never each hold half of what they need. Every further engine or encoder has a group of its own, and
starts whenever that is granted. An actor can use only its own bundle, so none takes another's GPUs.
"""

import math
import uuid
from collections import deque
from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pipeline.config.nodes import nodes_for
from pipeline.planning.placement import Placement


def has_free_gpus(placement: Placement) -> bool:
    wanted = sum(pool.gpus * pool.least for pool in (placement.engines, placement.encoders) if pool)
    return ray.available_resources().get("GPU", 0) >= round(wanted, 3)


class Reservation:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        engines, encoders = placement.engines, placement.encoders
        # Engines that share a GPU share a bundle, or Ray would scatter them over all GPUs.
        engine = [1.0] * int(engines.gpus) if placement.spans_nodes else [engines.gpus * placement.engines_on_gpu]
        self._bundles = {
            "engines": [round(gpus, 3) for gpus in engine if gpus],
            "encoders": [encoders.gpus] if encoders and encoders.gpus else [],
        }
        self._groups: list[PlacementGroup] = []
        self._names: list[str] = []  # of the actors that are in no group
        self._vacant: dict[str, deque[tuple[PlacementGroup, int]]] = {stage: deque() for stage in self._bundles}
        # The other engines ask first, which leaves for the encoder the GPUs that no engine can use.
        self._further = self._ask_for_engines(engines.least // placement.engines_on_gpu - 1)
        self._first = self._ask("engines", "encoders") if placement.device == "gpu" else None

    def __str__(self) -> str:
        """What a run cannot start without."""
        engine, encoder = (sum(self._bundles[stage]) for stage in ("engines", "encoders"))
        if not engine:
            return f"{encoder:g} GPU for an encoder"
        where = "GPU" if engine <= 1 else "GPUs" if self.placement.spans_nodes else "GPUs on one node"
        return f"{engine:g} {where} for an engine" + f", and {encoder:g} for an encoder" * bool(encoder)

    def wait(self, seconds: float) -> bool:
        """Whether the run can start. Until it can, it holds on to nothing."""
        if self._first is None:
            return True
        if not self._first.wait(seconds):
            for group in [group for group in self._further if _state(group) != "PENDING"]:
                self._further.remove(group)
                self._groups.remove(group)
                remove_placement_group(group)
            return False
        placement, engine_bundles = self.placement, len(self._bundles["engines"])
        self._further += self._ask_for_engines(
            placement.engines.least // placement.engines_on_gpu - 1 - len(self._further)
        )
        for group in (self._first, *self._further):
            self._offer("engines", group, 0)
        self._offer("encoders", self._first, engine_bundles)
        return True

    def lacks_a_node(self) -> bool:
        """Whether GPUs that it held are gone, and Ray has found no others."""
        return any(_state(group) == "RESCHEDULING" for group in list(self._groups))

    def gpus(self) -> int:
        """Those that it holds now. Part of a GPU is paid for like a whole one."""
        held = [group for group in list(self._groups) if _state(group) == "CREATED"]
        return math.ceil(round(sum(bundle["GPU"] for group in held for bundle in group.bundle_specs), 3))

    def for_engine(self) -> dict[str, Any]:
        """The options of the next actor. One that spans nodes runs beside its first GPU, but takes none."""
        return self._options("engines", 0 if self.placement.spans_nodes else self.placement.engines.gpus)

    def for_encoder(self) -> dict[str, Any]:
        return self._options("encoders", sum(self._bundles["encoders"]))

    def kill_actors(self) -> None:
        """Those that need no GPU. The others die with their group."""
        while self._names:
            with suppress(ValueError):  # it is gone already
                ray.kill(ray.get_actor(self._names.pop()))

    def close(self) -> None:
        while self._groups and ray.is_initialized():
            remove_placement_group(self._groups.pop())

    def _options(self, stage: str, gpus: float) -> dict[str, Any]:
        if not self._bundles[stage]:
            self._names.append(name := f"mmpipe-{stage}-{uuid.uuid4().hex}")
            return {"name": name, "label_selector": nodes_for(stage)}
        if not self._vacant[stage]:
            self._offer(stage, self._ask(stage), 0)
        strategy = PlacementGroupSchedulingStrategy(*self._vacant[stage].popleft())
        return {"num_gpus": gpus, "scheduling_strategy": strategy}

    def _offer(self, stage: str, group: PlacementGroup, bundle: int) -> None:
        self._vacant[stage] += [(group, bundle)] * (self.placement.engines_on_gpu if stage == "engines" else 1)

    def _ask_for_engines(self, count: int) -> list[PlacementGroup]:
        return [self._ask("engines") for _ in range(count) if self._bundles["engines"]]

    def _ask(self, *stages: str) -> PlacementGroup:
        bundles = [{"GPU": gpus} for stage in stages for gpus in self._bundles[stage]]
        selectors = [nodes_for(stage) for stage in stages for _ in self._bundles[stage]]
        self._groups.append(placement_group(bundles, strategy="PACK", bundle_label_selector=selectors))
        return self._groups[-1]


def _state(group: PlacementGroup) -> str:
    return placement_group_table(group)["state"]
