"""Between steps 3 and 4, where requests depend on answers: make those that the stored answers now allow.

Each method after `read` follows a shuffle.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import storage, tables
from pipeline.io.keys import hash_bytes
from pipeline.io.schemas import ANSWERS
from pipeline.planning.resolved import ResolvedJob
from pipeline.stages.group import keys_to_look_up, standing
from pipeline.stages.requests import build_requests, count_requests
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Indexed
from pipeline.tasks.attempts import outcomes_of
from pipeline.tasks.cascade import Calibration, Pair, draws_of, first_pairs
from pipeline.tasks.columns import by_task


@dataclass(frozen=True)
class Followed:
    indexed: Indexed
    models: set[int]  # the places in ResolvedJob.models of those that have requests to answer
    pairs: dict[str, list[Pair] | None]  # for each cascade that lacks its threshold; None while the small model works

    @property
    def is_finished(self) -> bool:
        return not (self.models or self.indexed.waiting or any(self.pairs.values()))


@dataclass(frozen=True)
class Follower:
    resolved: ResolvedJob
    state: StateFolder
    run: str
    shards: list[tuple[Indexed, dict[str, Calibration]]]
    partitions: int

    def read(self, shard: int) -> pa.Table:
        return keys_to_look_up(self.state.index_file(self.shards[shard][0].asked_id), shard, self.partitions)

    def find_answers(self, keys: pa.Table) -> pa.Table:
        """By key. A key with no answer, or with a failure that this run will try again, leaves a row of nulls."""
        answers = AnswerStore(self.state.answers).look_up(keys["key"])
        answers = standing(answers, self.run, self.resolved.job.run.retry_failed)
        found = answers.take(pc.index_in(keys["key"], tables.whole(answers["key"])))
        return found.append_column("shard", keys["shard"])

    def follow(self, answers: pa.Table) -> list[tuple[int, Followed]]:
        """By shard."""
        by_shard = tables.split_by(answers, "shard")
        return [(shard, self._follow(shard, own.select(ANSWERS.names))) for shard, own in by_shard]

    def _follow(self, shard: int, answers: pa.Table) -> Followed:
        indexed, calibrations = self.shards[shard]
        rows = tables.read_table(self.state.index_file(indexed.scan_id))
        requests = tables.read_table(self.state.index_file(indexed.asked_id)).replace_schema_metadata()
        if waiting := requests["task"].null_count:
            requests = build_requests(rows, self.resolved, requests, answers, calibrations)
        if requests["task"].null_count < waiting:
            data = tables.to_parquet(requests.combine_chunks())
            indexed = replace(indexed, followed_id=hash_bytes(data), **count_requests(rows, requests, self.resolved))
            storage.write_bytes(self.state.index_file(indexed.asked_id), data)
        outcomes = outcomes_of(requests, answers)
        slots = np.array(self.resolved.slot_models)
        unanswered = pc.and_not(outcomes["asked"], outcomes["settled"]).to_numpy().reshape(len(slots), len(rows))
        pairs: dict[str, list[Pair] | None] = {}
        for name, own in by_task(self.resolved.settings["tasks"], outcomes).items():
            config = self.resolved.job.tasks[name]
            if config.cascade and calibrations[name].threshold is None:
                small, large = own.slice(0, len(rows)), own.slice(len(rows))
                found = first_pairs(small, large, draws_of(rows["row_id"], config.seed), config.cascade.sample)
                pairs[name] = found if small["settled"].to_numpy().all() else None
        return Followed(indexed, set(slots[unanswered.any(axis=1)].tolist()), pairs)
