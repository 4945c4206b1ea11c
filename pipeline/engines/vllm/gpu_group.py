"""The placement group of an engine that spans nodes. Run as a script, this removes one."""

from __future__ import annotations

import contextlib
import sys
import uuid
from typing import TYPE_CHECKING

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pipeline.config.nodes import FOR_ENGINES
from pipeline.engines.startup import ray_actor_id
from pipeline.errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Callable


class GpuGroup:
    """One bundle for each GPU. Ray would keep the group until the whole job ends, so we remove it."""

    def __init__(self, gpus: int) -> None:
        # A restarted actor keeps its id, and so finds the group that it left when its node was lost.
        name = f"mmpipe-engine-{ray_actor_id() or uuid.uuid4().hex}"
        with contextlib.suppress(ValueError):  # there is none
            ray.util.remove_placement_group(ray.util.get_placement_group(name))
        self.group = ray.util.placement_group(
            [{"GPU": 1}] * gpus, strategy="PACK", name=name, bundle_label_selector=[FOR_ENGINES] * gpus
        )

    @property
    def removal_command(self) -> list[str]:
        context = ray.get_runtime_context()
        return [sys.executable, "-m", __name__, context.gcs_address, self.group.id.hex()]

    def fetch_everywhere(self, fetch: Callable[[], list[str]]) -> None:
        """Wait for the GPUs, and call `fetch` beside each. vLLM gives every rank the paths seen here."""
        task = ray.remote(num_cpus=0)(lambda: fetch())
        calls = [
            task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, index)).remote()
            for index in range(self.group.bundle_count)
        ]
        here = fetch()
        for there in ray.get(calls):
            if there != here:
                raise ConfigError(
                    f"An engine that spans nodes needs the model at one path on all of them, but one has "
                    f"{here} and another {there}: give every node the same cache folder."
                )

    def close(self) -> None:
        if ray.is_initialized():
            ray.util.remove_placement_group(self.group)


if __name__ == "__main__":
    address, group_id = sys.argv[1:]
    ray.init(address, log_to_driver=False)
    # By id, because a restarted actor may already have given the name to a new group.
    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
