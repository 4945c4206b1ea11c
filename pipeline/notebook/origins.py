"""Where a result's media lies, so that its rows can be asked about again."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from pipeline.errors import ConfigError, RowError
from pipeline.io import tables
from pipeline.records import MediaInfo
from pipeline.report.rows import reading_job
from pipeline.report.status import Snapshot
from pipeline.report.thumbnails import MediaIndex, media_indexes
from pipeline.sources.roles import EMBEDDED, HEAD_ROWS, gather_evidence
from pipeline.stages.scan import fetch_media

_BATCH_ROWS = 64


class Origins:
    def __init__(self, snapshot: Snapshot, scratch: str | None = None) -> None:
        """Input under `scratch` is about to be replaced, so it is linked into a folder that lasts as long as this."""
        self._snapshot = snapshot
        self.indexes: list[MediaIndex] = []
        kept: str | None = None
        for each, index in media_indexes(snapshot):
            shard = each.shard
            if scratch and shard.uri.startswith(scratch + os.sep):
                folder = shard.uri if os.path.isdir(shard.uri) else os.path.dirname(shard.uri)
                if kept is None:
                    kept = tempfile.mkdtemp(prefix="mmpipe-result-")
                    weakref.finalize(self, shutil.rmtree, kept, ignore_errors=True)
                    shutil.copytree(folder, kept, copy_function=os.link, dirs_exist_ok=True)
                shard = replace(shard, uri=kept + shard.uri.removeprefix(folder))
            self.indexes.append((replace(each, shard=shard), index))

    def attach(self, rows: pa.Table) -> Iterator[pa.Table]:
        """The output's rows, a few at a time, with their media in `image_bytes` and `audio_bytes`."""
        signs = gather_evidence(rows[:HEAD_ROWS].to_pylist())
        rows = rows.drop_columns([name for name in rows.column_names if signs.get(name) == EMBEDDED])
        kinds = {item["kind"] for _, index in self.indexes for media in index["media"].to_pylist() for item in media}
        found = self._fetch(set(rows["row_id"].to_pylist()) if len(rows) else set(), min(kinds, default="image"))
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = rows.slice(start, _BATCH_ROWS)
            media = list(islice(found, len(batch)))
            if [row_id for row_id, _ in media] != batch["row_id"].to_pylist():
                raise ConfigError("The result's output has changed since it was made: pass the original data.")
            for kind in sorted(kinds):
                cells = [[data for its_kind, data in items if its_kind == kind] for _, items in media]
                batch = tables.with_column(batch, f"{kind}_bytes", pa.array(cells, pa.list_(pa.large_binary())))
            yield batch

    def _fetch(self, wanted: set[str], usual_kind: str) -> Iterator[tuple[str, list[tuple[str, bytes]]]]:
        job = reading_job(self._snapshot)
        for origin, index in self.indexes:
            rows = {row["place"]: row for row in index.to_pylist() if row["row_id"] in wanted}
            infos = {place: [MediaInfo(**item) for item in row["media"]] for place, row in rows.items()}
            for place, contents in fetch_media(origin.shard, job, infos, None):
                if isinstance(contents, RowError):
                    raise ConfigError(f"The result's media cannot be read again ({contents}).")
                items: list[tuple[str, bytes]] = list(zip([info.kind for info in infos[place]], contents, strict=True))
                # An empty file keeps a row that could not be read from being asked as text.
                yield rows[place]["row_id"], [(usual_kind, b"")] if rows[place]["error"] else items
