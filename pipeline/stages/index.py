"""Step 1: one shard to two small tables, its rows and its requests. A table that exists is not made again."""

from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage, tables
from pipeline.errors import ShardError
from pipeline.keys import hash_bytes, hash_values
from pipeline.recipe import Recipe
from pipeline.records import Shard
from pipeline.schemas import user_columns
from pipeline.stages.requests import build_requests
from pipeline.stages.scan import rescan_rows, scan_shard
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
        if scanned is None:
            scan_id, scanned = self._scan(shard)
        elif scanned["retry"] or (self.recipe.job.run.retry_failed and scanned["failed"]):
            scanned = self._retry(shard, scan_id, scanned)
        requests_id = self.recipe.requests_id(scan_id)
        digest = hash_values(requests_id, scanned["digest"])
        stored = tables.read_note(self.state.index_file(requests_id))
        if stored and stored["digest"] == digest:
            return Indexed(**stored)

        rows = tables.read_table(self.state.index_file(scan_id))
        requests = build_requests(rows, self.recipe)
        asked = pc.is_valid(requests["key"]).to_numpy().reshape(self.recipe.slots, len(rows))
        indexed = Indexed(
            scan_id,
            requests_id,
            digest,
            columns=encode_schema(user_columns(rows).schema),
            rows=len(rows),
            rows_seen=scanned["rows_seen"],
            rows_read=rows["error"].null_count,
            rows_failed=int((pc.is_valid(rows["error"]).to_numpy() | ~asked.all(axis=0)).sum()),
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

    def _scan(self, shard: Shard) -> tuple[str, dict[str, Any]]:
        whole = self.recipe.scan_id(shard)
        scan = scan_shard(shard, self.recipe.job, limit=self.limit, staging=self.state.staging(whole))
        scan_id = self.recipe.scan_id(shard, self.limit) if len(scan.table) == self.limit else whole
        return scan_id, self._store(scan_id, scan.table, {"rows_seen": scan.rows_seen, "damage": scan.damage})

    def _retry(self, shard: Shard, scan_id: str, scanned: dict[str, Any]) -> dict[str, Any]:
        """Read the failed rows again, and only those."""
        job = self.recipe.job
        rows = tables.read_table(self.state.index_file(scan_id)).replace_schema_metadata()
        again = pc.is_valid(rows["error"]) if job.run.retry_failed else pc.struct_field(rows["error"], "transient")
        places = rows["place"].filter(again).to_pylist()
        retried = rescan_rows(shard, job, rows, places, self.state.staging(self.recipe.scan_id(shard)))
        return scanned if retried["error"].equals(rows["error"]) else self._store(scan_id, retried, scanned)

    def _store(self, scan_id: str, rows: pa.Table, known: dict[str, Any]) -> dict[str, Any]:
        scanned = known | {
            "digest": hash_bytes(tables.to_parquet(rows, known["damage"])),
            "rows": len(rows),
            "failed": len(rows) - rows["error"].null_count,
            "retry": bool(pc.any(pc.struct_field(rows["error"], "transient")).as_py()),
        }
        storage.write_bytes(self.state.index_file(scan_id), tables.to_parquet(rows, scanned))
        return scanned
