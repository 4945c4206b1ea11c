"""Step 1: one shard to two small tables, its rows and its requests. A table that exists is not made again."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage, tables
from pipeline.errors import ShardError
from pipeline.keys import hash_bytes, hash_values
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.schemas import user_columns
from pipeline.stages.requests import build_requests
from pipeline.stages.scan import scan_shard
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Indexed, encode_schema


@dataclass(frozen=True)
class Indexer:
    recipe: Recipe
    state: StateFolder
    limit: int | None = None

    def __call__(self, shard: Shard) -> tuple[str, Indexed | ShardError]:
        try:
            return shard.name, self._index(shard)
        except ShardError as error:
            return shard.name, error

    def _index(self, shard: Shard) -> Indexed:
        scan_id, scanned = self._stored_scan(shard)
        if scanned is None or scanned["retry"] or (self.recipe.job.run.retry_failed and scanned["failed"]):
            scan_id, scanned = self._scan(shard, earlier=scanned and scan_id)
        requests_id = self.recipe.requests_id(scan_id)
        digest = hash_values(requests_id, scanned["digest"])
        stored = tables.read_note(self.state.index_file(requests_id))
        if stored and stored["digest"] == digest:
            return Indexed(**stored)

        rows = tables.read_table(self.state.index_file(scan_id))
        requests = build_requests(rows, self.recipe)
        asked = pc.is_valid(requests["key"]).to_numpy().reshape(len(self.recipe.job.tasks), len(rows))
        indexed = Indexed(
            scan_id,
            requests_id,
            digest,
            columns=encode_schema(user_columns(rows).schema),
            rows=len(rows),
            rows_seen=scanned["rows_seen"],
            rows_failed=int((~asked.all(axis=0)).sum()),
            media_refs=len(pc.list_flatten(rows["media"])),
            requests=int(asked.sum()),
            has_prompts=rows["messages"].null_count < len(rows),
            damage=scanned["damage"],
            retry=scanned["retry"],
        )
        storage.write_bytes(self.state.index_file(requests_id), tables.to_parquet(requests, asdict(indexed)))
        return indexed

    def _stored_scan(self, shard: Shard) -> tuple[str, Any]:
        whole = self.recipe.scan_id(shard)
        scanned = tables.read_note(self.state.index_file(whole))
        if self.limit is None or (scanned and scanned["rows"] <= self.limit):
            return whole, scanned
        part = self.recipe.scan_id(shard, self.limit)
        return part, tables.read_note(self.state.index_file(part))

    def _scan(self, shard: Shard, earlier: str | None) -> tuple[str, dict[str, Any]]:
        whole = self.recipe.scan_id(shard)
        scan = scan_shard(shard, self.recipe.job, limit=self.limit, staging=self.state.staging(whole))
        rows = scan.table
        if earlier:
            rows = _keep_good_rows(rows, tables.read_table(self.state.index_file(earlier)))
        transient = pc.any(pc.struct_field(rows["error"], "transient")).as_py()
        scanned = {
            "digest": hash_bytes(tables.to_parquet(rows, scan.damage)),
            "rows": len(rows),
            "rows_seen": scan.rows_seen,
            "failed": len(rows) - rows["error"].null_count,
            "damage": scan.damage,
            "retry": bool(transient or scan.damage),
        }
        scan_id = self.recipe.scan_id(shard, self.limit) if len(rows) == self.limit else whole
        storage.write_bytes(self.state.index_file(scan_id), tables.to_parquet(rows, scanned))
        return scan_id, scanned


def _keep_good_rows(rows: pa.Table, earlier: pa.Table) -> pa.Table:
    """A retry must not trade a row that was read before for a failure, as when its URL has since died."""
    before = pc.index_in(rows["row_id"], earlier["row_id"].combine_chunks())
    was_good = pc.fill_null(pc.is_null(earlier["error"]).take(before), False)
    restore = pc.and_(was_good, pc.is_valid(rows["error"])).to_numpy()
    if not restore.any() or earlier.schema != rows.schema:
        return rows
    positions = np.where(restore, len(rows) + pc.fill_null(before, 0).to_numpy(), np.arange(len(rows)))
    return pa.concat_tables([rows, earlier]).take(positions)
