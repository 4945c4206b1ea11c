"""A job whose requests depend on answers, seen from the driver: what each shard needs next, and from which model."""

import heapq
import json
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from pipeline.driver.planner import Planner
from pipeline.io import storage, tables
from pipeline.runners import dataflow
from pipeline.stages.follow import Followed, Follower
from pipeline.state.manifest import Entry
from pipeline.tasks.cascade import Calibration, Pair, calibrate

Left = dict[str, set[int]]  # by the name of each unfinished shard, the models that it has requests for


class Steps:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._resolved = planner, planner.resolved
        self._cascades = {name: task.cascade for name, task in planner.resolved.job.tasks.items() if task.cascade}
        self._samples: dict[str, list[Pair] | None] = {}  # as the last `follow` found them

    def follow(self, entries: Sequence[Entry]) -> tuple[Left, bool]:
        """Make the requests that the stored answers allow. Also returns whether there were any to decide."""
        planner, resolved = self._planner, self._resolved
        shards = [(entry, entry.indexed) for entry in entries if entry.indexed]
        shards = [(entry, indexed) for entry, indexed in shards if indexed.waiting or len(resolved.models) > 1]
        left: Left = {}
        self._samples, advanced = {name: [] for name in self._cascades}, False
        if not shards:
            return left, advanced
        given = [
            (indexed, {name: known.get(indexed.scan_id, Calibration()) for name, known in self._calibrations.items()})
            for _, indexed in shards
        ]
        partitions = planner.partitions([indexed for _, indexed in shards])
        follower = Follower(resolved, planner.state, planner.run, given, partitions)
        steps = [("bucket", follower.find_answers), ("shard", follower.follow)]
        with planner.progress.stage("group"):
            for position, followed in dataflow.exchange(range(len(shards)), follower.read, steps, partitions):
                entry, before = shards[position]
                entry.indexed = followed.indexed
                advanced |= followed.indexed != before
                self._add_to_samples(followed)
                if not followed.is_finished:
                    left[entry.shard.name] = followed.models
        return left, advanced

    def settle(self, entries: Sequence[Entry]) -> Left:
        """Follow as far as the stored answers go. These must be all the unfinished shards, which cascades sample."""
        while True:
            left, advanced = self.follow(entries)
            entries = [entry for entry in entries if entry.shard.name in left]
            changed = [self._calibrate(name, sample, entries) for name, sample in self._samples.items() if sample]
            if not (advanced or any(changed)):
                return left

    def _add_to_samples(self, followed: Followed) -> None:
        for name, pairs in followed.pairs.items():
            if pairs is None or (sample := self._samples[name]) is None:
                self._samples[name] = None
            else:
                self._samples[name] = heapq.nsmallest(self._cascades[name].sample, sample + pairs)

    def _calibrate(self, name: str, sample: list[Pair], entries: Sequence[Entry]) -> bool:
        """Returns whether anything has changed."""
        known, calibration = self._calibrations[name], calibrate(sample, self._cascades[name])
        scans = [entry.indexed.scan_id for entry in entries if entry.indexed]
        scans = [scan for scan in scans if known.get(scan, Calibration()).threshold is None]
        changed = any(known.get(scan) != calibration for scan in scans)
        known |= dict.fromkeys(scans, calibration)
        if calibration.threshold is not None:
            record = json.dumps({"calibration": vars(calibration), "scans": scans})
            storage.write_bytes(storage.join(self._folder(name), f"{uuid.uuid4().hex}.json"), record.encode())
            self._planner.progress.say(
                f"Task {name!r}: the two models agree on {sum(bool(pair.agrees) for pair in sample):,} of "
                f"{len(sample):,} sampled rows. The small one's choice stands where its probability is above "
                f"{calibration.threshold:.4g}."
            )
        return changed

    @cached_property
    def _calibrations(self) -> dict[str, dict[str, Calibration]]:
        """By task, then by the scan of each shard that was sampled from. A shard keeps its threshold for good."""
        found: dict[str, dict[str, Calibration]] = {name: {} for name in self._cascades}
        for name, known in found.items():
            folder = self._folder(name)
            files = [storage.join(folder, file) for file in sorted(storage.list_names(folder))]
            for data in tables.in_threads(storage.read_bytes, files):
                with suppress(ValueError):  # the shards of a damaged record are sampled again
                    record = json.loads(data)
                    known |= dict.fromkeys(record["scans"], Calibration(**record["calibration"]))
        return found

    def _folder(self, name: str) -> str:
        return self._planner.state.path("cascades", self._resolved.lineage(name))
