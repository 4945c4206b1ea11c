"""The placement group of an engine that spans nodes. The driver makes it, and starts the engine's actor in it."""

from collections.abc import Callable

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pipeline.errors import ConfigError


def fetch_everywhere(gpus: int, fetch: Callable[[], list[str]]) -> PlacementGroup:
    """Call `fetch` beside each of the group's first GPUs, which are the engine's. vLLM gives all ranks our paths."""
    group = ray.util.get_current_placement_group()
    assert group
    task = ray.remote(num_cpus=0)(lambda: fetch())
    calls = [
        task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
        for index in range(gpus)
    ]
    here = fetch()
    for there in ray.get(calls):
        if there != here:
            raise ConfigError(
                f"An engine that spans nodes needs the model at one path on all of them, but one has "
                f"{here} and another {there}: give every node the same cache folder."
            )
    return group


def bundles_by_node(group: PlacementGroup, gpus: int) -> list[int]:
    """The ranks' bundles, with those of one node together. A further one in the group is an encoder's."""
    node_of = placement_group_table(group)["bundles_to_node_id"]
    return sorted(range(gpus), key=lambda index: (node_of[index] != node_of[0], node_of[index]))
