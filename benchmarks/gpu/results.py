"""Results as lines of JSON, and the comparison of those that were measured alike."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.gpu.trial import Line
from benchmarks.gpu.workloads import WORKLOADS

PEERS = ("offline", "serve", "ray")
_ALIKE = ("model", "card", "engine_args", "preprocessing")


def record(line: Line, file: Path) -> None:
    if "rate" in line:
        line["gpu_hours_a_million"] = round(1e6 / 3600 * _gpu_seconds(line), 3)
    if "work_seconds" in line:  # what the workload would take as a job of its own
        line["wall_seconds"] = round(line["start_seconds"] + line["work_seconds"], 1)
    text = json.dumps(line)
    print(text, flush=True)
    with file.open("a") as results:
        print(text, file=results)


def _read(file: Path) -> list[Line]:
    return [line for line in map(json.loads, filter(str.strip, file.read_text().splitlines())) if "rate" in line]


def tower_rate(file: Path, conditions: Line) -> float | None:
    towers = [line for line in _read(file) if line["side"] == "tower"]
    return next((line["rate"] for line in towers[::-1] if _values(line, _ALIKE) == _values(conditions, _ALIKE)), None)


def comparisons(file: Path) -> Iterator[Line]:
    """One for each workload and `--set`. A rerun replaces a result, and each other side counts at its best settings."""
    same = (*_ALIKE, "side", "workload", "set", "arguments", "front_ends")
    latest = {_values(line, same): line for line in _read(file)}
    worst_first = sorted(latest.values(), key=lambda line: (not line.get("too_short"), -_gpu_seconds(line)))
    for ours in (line for line in latest.values() if line["side"] == "mmpipe"):
        alike = (line for line in worst_first if _values(line, _ALIKE) == _values(ours, _ALIKE))
        alike = [line for line in alike if line.get("workload") in (None, ours["workload"])]
        plain = next((line for line in alike if line.get("set") == [] and line is not ours), {})
        yield _compare(ours, {line["side"]: line for line in alike}) | _moved(ours, plain)


def _moved(ours: Line, plain: Line) -> Line:
    """How far `--set` moved the probabilities. For scale, it is also given against another picture's."""
    if "first_probabilities" not in ours.keys() & plain.keys():
        return {}
    changed, usual = np.array(list(zip(ours["first_probabilities"], plain["first_probabilities"], strict=False))).T
    figures = {
        "mean": np.abs(changed - usual).mean(),
        "largest": np.abs(changed - usual).max(),
        "same_choice": ((changed > 0.5) == (usual > 0.5)).mean(),
        "mean_to_a_neighbour": np.abs(changed - np.roll(usual, 1)).mean(),
    }
    return {"moved": {name: round(float(value), 4) for name, value in figures.items()}}


def _compare(ours: Line, others: dict[str, Line]) -> Line:
    """Ratios are of GPU time, so they hold when the sides used different numbers of cards."""
    sides = others | {"mmpipe": ours}
    result = {name: ours[name] for name in ("model", "card", "workload", "set")}
    for figure in ("rate", "gpu_hours_a_million"):
        result[figure] = {name: line[figure] for name, line in sides.items()}
    result["too_short"] = [name for name, line in sides.items() if line.get("too_short")]
    if peers := {name: _gpu_seconds(others[name]) for name in PEERS if name in others}:
        result["best_peer"] = best = min(peers, key=peers.__getitem__)
        result["ratio_to_best_peer"] = round(peers[best] / _gpu_seconds(ours), 3)
    if others.keys() >= {"language", "tower"}:
        limit = _gpu_seconds(others["language"]) + _gpu_seconds(others["tower"])
        result["rate"]["limit"] = round(ours["gpus"] / limit, 2)
        result["gpu_hours_a_million"]["limit"] = round(1e6 / 3600 * limit, 3)
        result["share_of_limit"] = round(limit / _gpu_seconds(ours), 3)
    if "offline" in others and WORKLOADS[ours["workload"]].tokens == 1:  # a long answer waits for its whole batch
        result["first_answer_ratio"] = round(ours["first_answer_seconds"] / others["offline"]["start_seconds"], 2)
    return {"side": "comparison"} | result


def _values(line: Line, names: tuple[str, ...]) -> str:
    return json.dumps(list(map(line.get, names)), sort_keys=True)


def _gpu_seconds(line: Line) -> float:
    """For one picture."""
    return line["gpus"] / line["rate"]
