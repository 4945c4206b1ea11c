"""Step 1: one shard to two small tables, its rows and its requests. A table that exists is not made again."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import ShardError
from pipeline.io import storage, tables
from pipeline.io.keys import hash_bytes, hash_values
from pipeline.io.schemas import user_columns
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import Shard
from pipeline.sources.rows.loader import noting_versions
from pipeline.stages.requests import build_requests, count_requests
from pipeline.stages.scan import rescan_rows, scan_shard
from pipeline.state.folder import StateFolder
from pipeline.state.links import store_links
from pipeline.state.manifest import Indexed, decode_schema, encode_schema
from pipeline.tasks.corrections import PROMPT_RULES, may_be_misworded


def is_misworded(indexed: Indexed, resolved: ResolvedJob) -> bool:
    """Whether an earlier release wrote these requests, and some may differ now."""
    if indexed.prompt_rules >= PROMPT_RULES:
        return False
    columns = decode_schema(indexed.columns)
    return any(may_be_misworded(task, columns) for task in resolved.tasks.values())


@dataclass(frozen=True)
class Indexer:
    resolved: ResolvedJob
    state: StateFolder
    limit: int | None = None

    def __call__(self, shard: Shard) -> tuple[str, Indexed | ShardError]:
        try:
            return shard.name, self._index(shard)
        except ShardError as error:
            return shard.name, error

    def _index(self, shard: Shard) -> Indexed:
        scan_id, scanned = self._stored_scan(shard)
        # Damage may have come about on the way, so such a scan is never taken as final.
        if scanned is None or scanned["damage"] or self._lost_its_links(scanned):
            scan_id, scanned = self._scan(shard)
        elif scanned["retry"] or (self.resolved.job.run.retry_failed and scanned["failed"]):
            scanned = self._retry(shard, scan_id, scanned)
        indexed = self._with_requests(scan_id, scanned)
        return replace(indexed, links_id=scanned.get("links"), skipped=scanned.get("skipped", {}))

    def _lost_its_links(self, scanned: dict[str, Any]) -> bool:
        try:
            return bool(scanned.get("links")) and not storage.describe(self.state.index_file(scanned["links"])).size
        except FileNotFoundError:
            return True

    def _with_requests(self, scan_id: str, scanned: dict[str, Any]) -> Indexed:
        requests_id = self.resolved.requests_id(scan_id)
        digest = hash_values(requests_id, scanned["digest"])
        stored = tables.read_note(self.state.index_file(requests_id))
        if stored and stored["digest"] == digest and not is_misworded(Indexed(**stored), self.resolved):
            return Indexed(**stored)

        rows = tables.read_table(self.state.index_file(scan_id))
        requests = build_requests(rows, self.resolved)
        media = pc.list_flatten(rows["media"])
        indexed = Indexed(
            scan_id,
            requests_id,
            digest,
            columns=encode_schema(user_columns(rows).schema),
            rows=len(rows),
            rows_seen=scanned["rows_seen"],
            rows_read=rows["error"].null_count,
            media_refs=len(media),
            has_prompts=rows["messages"].null_count < len(rows),
            damage=scanned["damage"],
            retry=scanned["retry"],
            downloads=len(media) - pc.struct_field(media, "staged").null_count,
            prompt_rules=PROMPT_RULES,
            **count_requests(rows, requests, self.resolved),
        )
        storage.write_bytes(self.state.index_file(requests_id), tables.to_parquet(requests, asdict(indexed)))
        return indexed

    def _stored_scan(self, shard: Shard) -> tuple[str, Any]:
        whole = self.resolved.scan_id(shard)
        scanned = tables.read_note(self.state.index_file(whole))
        if self.limit is None or (scanned and scanned["rows"] <= self.limit):
            return whole, scanned
        part = self.resolved.scan_id(shard, self.limit)
        return part, tables.read_note(self.state.index_file(part))

    def _scan(self, shard: Shard) -> tuple[str, dict[str, Any]]:
        whole = self.resolved.scan_id(shard)
        versions: dict[str, str] = {}
        with noting_versions(versions if self.resolved.job.run.watch_media else None):
            scan = scan_shard(shard, self.resolved.job, limit=self.limit, staging=self.state.staging(whole))
        scan_id = self.resolved.scan_id(shard, self.limit) if len(scan.table) == self.limit else whole
        links = store_links(self.state, shard, versions, None)
        known = {"rows_seen": scan.rows_seen, "damage": scan.damage, "skipped": scan.skipped, "links": links}
        return scan_id, self._store(scan_id, scan.table, known)

    def _retry(self, shard: Shard, scan_id: str, scanned: dict[str, Any]) -> dict[str, Any]:
        """Read the failed rows again, and only those."""
        job = self.resolved.job
        rows = tables.read_table(self.state.index_file(scan_id)).replace_schema_metadata()
        again = pc.is_valid(rows["error"]) if job.run.retry_failed else pc.struct_field(rows["error"], "transient")
        places = rows["place"].filter(again).to_pylist()
        versions: dict[str, str] = {}
        with noting_versions(versions if job.run.watch_media else None):
            retried = rescan_rows(shard, job, rows, places, self.state.staging(self.resolved.scan_id(shard)))
        if retried["error"].equals(rows["error"]):
            return scanned
        links = store_links(self.state, shard, versions, scanned.get("links"))
        return self._store(scan_id, retried, scanned | {"links": links})

    def _store(self, scan_id: str, rows: pa.Table, known: dict[str, Any]) -> dict[str, Any]:
        scanned = known | {
            "digest": hash_bytes(tables.to_parquet(rows, known["damage"])),
            "rows": len(rows),
            "failed": len(rows) - rows["error"].null_count,
            "retry": bool(pc.any(pc.struct_field(rows["error"], "transient")).as_py()),
        }
        storage.write_bytes(self.state.index_file(scan_id), tables.to_parquet(rows, scanned))
        return scanned
