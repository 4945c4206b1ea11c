"""After indexing, for a job that marks copies: each row's representative, and the size of its cluster.

A picture joins the earliest one that looks like it, unless that one has joined another. So every row is near its
own representative, and no chain of small differences links unlike pictures.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.input import DedupeConfig
from pipeline.io import storage, tables
from pipeline.io.keys import hash_bytes
from pipeline.io.schemas import MARKS
from pipeline.media.image import perceptual
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Indexed

_ROW_BITS = 32  # a row's `order` is its shard's number, then its position there
_MARKER = (1 << _ROW_BITS) - 1  # the position of a row that takes even an empty shard to `write`
_LEADERS = 64  # a picture is compared with this many of each band's earliest, never with all


@dataclass(frozen=True)
class Marker:
    state: StateFolder
    config: DedupeConfig
    shards: list[Indexed]
    version: str

    @property
    def steps(self) -> list[tuple[str, Callable[[pa.Table], Any]]]:
        """Each follows a shuffle by its column."""
        if self.config.near is None:
            return [("set", lambda rows: _spread(_gather(rows))), ("shard", self._write)]
        steps = [("set", _gather_with_bands), ("route", self._link), ("route", _choose), ("route", _spread)]
        return [*steps, ("shard", self._write)]

    def read(self, shard: int) -> pa.Table:
        indexed = self.shards[shard]
        rows = tables.read_table(self.state.index_file(indexed.scan_id), ["row_id", "media", "messages", "error"])
        media = tables.whole(rows["media"])
        counts = np.diff(media.offsets.to_numpy())
        keys = pc.binary_join(pa.ListArray.from_arrays(media.offsets, media.values.field("key")), "")
        text = pc.coalesce(rows["messages"].cast(pa.string()), rows["row_id"])
        columns = {
            "set": pc.if_else(counts > 0, keys, text),
            "order": (shard << _ROW_BITS) + np.arange(len(rows)),
            "row_id": rows["row_id"],
            "look": media.values.field("look").take(pa.array(media.offsets.to_numpy()[:-1], mask=counts != 1)),
        }
        if self.config.near == "reuse":
            requests = tables.read_table(self.state.index_file(indexed.requests_id), ["key", "question"])
            slots = len(requests) // max(len(rows), 1)
            by_row = requests.take(np.arange(len(requests)).reshape(slots, len(rows)).T.ravel())
            for name in by_row.column_names:
                columns[name] = pa.ListArray.from_arrays(np.arange(len(rows) + 1) * slots, tables.whole(by_row[name]))
        table = pa.table(columns).filter(pc.is_null(rows["error"]))
        marker = pa.Table.from_pylist([{"set": f"\0{shard}", "order": (shard << _ROW_BITS) + _MARKER}], table.schema)
        return pa.concat_tables([table, marker])

    def _link(self, table: pa.Table) -> pa.Table:
        """By band: link each picture to the earliest that it is near. The pictures' own rows pass through."""
        is_band = pc.is_null(table["members"])
        bands = table.filter(is_band).sort_by([("route", "ascending"), ("order", "ascending")])
        hashes, starts = _hashes(bands), tables.run_starts(bands["route"])
        firsts = np.repeat(starts, np.diff(starts, append=len(bands)))
        nearest, waiting = np.arange(len(bands)), np.arange(len(bands))
        for rank in range(_LEADERS):
            waiting = waiting[waiting > firsts[waiting] + rank]
            near = perceptual.alike(hashes[waiting], hashes[firsts[waiting] + rank], self.config.near_distance)
            nearest[waiting[near]] = firsts[waiting[near]] + rank
            waiting = waiting[~near]
        links = tables.with_column(bands, "parent", bands["order"].take(nearest))
        table = pa.concat_tables([table.filter(pc.invert(is_band)), links.filter(nearest < np.arange(len(bands)))])
        return tables.with_column(table, "route", table["order"])

    def _write(self, rows: pa.Table) -> list[tuple[int, Indexed]]:
        return [(shard, self._mark(self.shards[shard], own)) for shard, own in tables.split_by(rows, "shard")]

    def _mark(self, indexed: Indexed, found: pa.Table) -> Indexed:
        positions = pc.bit_wise_and(found["order"], _MARKER)
        found = found.take(pc.index_in(np.arange(indexed.rows), tables.whole(positions)))
        marks_id = self._store(found.select(MARKS.names).cast(MARKS))
        reuse_id = self._reuse(indexed, found) if self.config.near == "reuse" else None
        if indexed.followed_id and reuse_id != indexed.reuse_id:  # its later requests came from other answers
            first = Indexed(**tables.read_note(self.state.index_file(indexed.requests_id)))
            indexed = replace(first, links_id=indexed.links_id, skipped=indexed.skipped)
        return replace(indexed, marks_id=marks_id, reuse_id=reuse_id, marked_with=self.version)

    def _reuse(self, indexed: Indexed, found: pa.Table) -> str | None:
        """The requests again, with the representative's key wherever a near copy asks what it asks."""
        near = np.flatnonzero(found["near"].fill_null(False).to_numpy())
        if not len(near):
            return None
        requests = tables.read_table(self.state.index_file(indexed.requests_id)).replace_schema_metadata()
        places = (near[:, None] + np.arange(0, len(requests), len(found))).ravel()
        theirs = pa.table({name: pc.list_flatten(found[name].take(near)) for name in ("key", "question")})
        theirs = theirs.take(pc.index_in(np.arange(len(requests)), pa.array(places)))
        same = pc.equal(requests["question"], theirs["question"]).fill_null(False)
        requests = tables.with_column(requests, "key", pc.if_else(same, theirs["key"], requests["key"]))
        return self._store(tables.with_column(requests, "place", pc.if_else(same, None, requests["place"])))

    def _store(self, table: pa.Table) -> str:
        data = tables.to_parquet(table.combine_chunks())
        name = hash_bytes(data)
        storage.write_bytes(self.state.index_file(name), data)
        return name


def _gather(rows: pa.Table) -> pa.Table:
    """By media set: one row for each, that of its first copy, with all its copies as `members`."""
    rows = rows.sort_by([("set", "ascending"), ("order", "ascending")])
    starts = tables.run_starts(rows["set"])
    members = pa.LargeListArray.from_arrays(np.append(starts, len(rows)), tables.whole(rows["order"]))
    firsts = rows.drop_columns("set").take(starts).append_column("members", members)
    return firsts.append_column("parent", firsts["order"])


def _gather_with_bands(rows: pa.Table) -> pa.Table:
    pictures = _gather(rows)
    seen = pictures.select(["order", "look"]).drop_null()
    bands = seen.take(np.repeat(np.arange(len(seen)), perceptual.BANDS))
    bands = tables.with_column(bands, "route", perceptual.band_keys(_hashes(seen)).ravel())
    return pa.concat_tables([pictures.append_column("route", pictures["order"]), bands], promote_options="default")


def _choose(table: pa.Table) -> pa.Table:
    """By picture: of its links, keep the earliest."""
    earliest = table.group_by("order").aggregate([("parent", "min")])
    pictures = table.filter(pc.is_valid(table["members"]))
    parents = earliest["parent_min"].take(pc.index_in(pictures["order"], tables.whole(earliest["order"])))
    return tables.with_column(tables.with_column(pictures, "parent", parents), "route", parents)


def _spread(pictures: pa.Table) -> pa.Table:
    """By parent: a row for each member. A picture whose parent has one of its own stays alone."""
    own = np.arange(len(pictures))
    roots = pc.if_else(pc.equal(pictures["parent"], pictures["order"]), pictures["order"], None)
    heads = pc.coalesce(pc.index_in(pictures["parent"], tables.whole(roots)).cast(pa.int64()), own).to_numpy()
    sizes = pc.list_value_length(pictures["members"]).to_numpy()
    copies = np.bincount(heads, sizes, len(pictures)).astype(np.int64)
    of_member, orders = np.repeat(heads, sizes), pc.list_flatten(pictures["members"])
    columns = {
        "shard": pc.shift_right(orders, _ROW_BITS),
        "order": orders,
        "representative": pictures["row_id"].take(of_member),
        "copies": copies[of_member],
        "near": np.repeat(heads != own, sizes),
    }
    asked = [name for name in ("key", "question") if name in pictures.column_names]
    return pa.table(columns | {name: pictures[name].take(of_member) for name in asked})


def _hashes(table: pa.Table) -> np.ndarray:
    return np.frombuffer(b"".join(table["look"].to_pylist()), np.uint8).reshape(-1, perceptual.HASH_BYTES)
