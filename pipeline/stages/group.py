"""Step 2: requests to work items. Its three methods after `read` each follow a shuffle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import storage, tables
from pipeline.io.schemas import REQUESTS
from pipeline.media.sniff import KINDS
from pipeline.models.base import Family
from pipeline.planning.resolved import ResolvedJob
from pipeline.records import MediaInfo, Request
from pipeline.stages.prefixes import find_sharing
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import SUFFIX, StateFolder

MAX_PROMPTS = 1000  # in one work item
UNDER_WAY = -1  # stands for the shard of a request that an earlier wave is answering
_HOT = 16  # a partition with fewer requests for one media set is too small a sample to split it by
_ROUNDING = 0.9
_SAMPLE = 64  # requests of a shard
_REQUEST_FIELDS = ["key", "task", "tokens", "sampling", "prompt_tokens", "max_tokens"]


@dataclass(frozen=True)
class Work:
    """What one shard owns."""

    shard: int  # its place in the list that was grouped
    uri: str | None  # the table of its items
    items: int
    requests: int
    media: int
    scaled_down: int  # of those, the pictures that the model gets with fewer pixels than they have
    prompt_tokens: int
    shared_tokens: int  # of those, about how many lie in a prefix that another request computes
    max_tokens: int
    longest: int  # the most tokens that one prompt and its answer take
    max_media: int  # in one prompt
    max_media_tokens: int  # of one image or clip


@dataclass(frozen=True)
class Grouper:
    resolved: ResolvedJob
    state: StateFolder
    run: str
    partitions: int
    folder: str | None  # where the items go; None only counts them
    slots: Sequence[bool] = (True,)  # which equal parts of a shard's requests are for this model

    def read(self, source: tuple[int, str]) -> pa.Table:
        shard, requests_id = source
        needed = [name for name in REQUESTS.names if name not in ("question", "error", "transform")]
        requests = tables.read_table(self.state.index_file(requests_id), needed)
        wanted = np.repeat(self.slots, len(requests) // len(self.slots))
        wanted &= pc.and_(pc.is_valid(requests["key"]), pc.is_valid(requests["place"])).to_numpy()
        requests = tables.first_of_each(requests.filter(wanted), "key")
        return tables.with_buckets(tables.with_constant(requests, "shard", shard), bucket_bits(self.partitions))

    def drop_answered(self, requests: pa.Table) -> pa.Table:
        """By key: keep the first copy of each request that has no answer, and name its item."""
        requests = tables.first_of_each(requests.sort_by([("shard", "ascending"), ("place", "ascending")]), "key")
        requests = requests.filter(pc.field("shard") != UNDER_WAY)
        known = AnswerStore(self.state.answers).look_up(requests["key"], ["key", "error", "run", "time"])
        settled = standing(known, self.run, self.resolved.job.run.retry_failed)["key"]
        requests = requests.filter(pc.invert(pc.is_in(requests["key"], settled.combine_chunks())))
        splits = pa.array(self._splits(requests)).cast(pa.string())
        items = pc.binary_join_element_wise(requests["media_set"], splits, "/")
        return requests.drop_columns(["bucket", "media_set"]).append_column("item", items)

    def _splits(self, requests: pa.Table) -> np.ndarray:
        """Spread a picture with very many prompts over several items, so that no partition takes them all."""
        if self.partitions == 1 or not len(requests):
            return np.zeros(len(requests), np.int64)
        sets = requests["media_set"].combine_chunks().dictionary_encode().indices.to_numpy()
        here = np.bincount(sets)[sets]
        parts = np.where(here >= _HOT, np.maximum(here * self.partitions // MAX_PROMPTS, 1), 1)
        # Rounding to a power of two makes partitions agree, though each sees its own sample.
        return tables.key_prefixes(requests["key"], 60) % (1 << np.log2(parts).astype(np.int64))

    def make_items(self, requests: pa.Table) -> pa.Table:
        """By media set: one row an item, placed at the first copy."""
        requests = requests.sort_by([(name, "ascending") for name in ("item", "shard", "place")])
        groups = tables.run_starts(requests["item"])
        ranks = np.arange(len(requests)) - np.repeat(groups, np.diff(groups, append=len(requests)))
        starts = np.flatnonzero(ranks % MAX_PROMPTS == 0)
        fields = [requests[name].combine_chunks() for name in _REQUEST_FIELDS]
        lists = pa.LargeListArray.from_arrays(
            np.append(starts, len(requests)), pa.StructArray.from_arrays(fields, _REQUEST_FIELDS)
        )
        return requests.select(["shard", "place", "media"]).take(starts).append_column("requests", lists)

    def gather(self, items: pa.Table) -> list[Work]:
        """By owning shard."""
        return tables.in_threads(lambda owned: self._store(*owned), tables.split_by(items, "shard"))

    def _store(self, shard: int, items: pa.Table) -> Work:
        uri = self.folder and storage.join(self.folder, f"{shard}{SUFFIX}")
        if uri:
            storage.write_bytes(uri, tables.to_parquet(items.sort_by("place")))
        requests = pa.Table.from_struct_array(pc.list_flatten(items["requests"]))
        media = pa.Table.from_struct_array(pc.list_flatten(items["media"]))
        family = self.resolved.family
        counted = media.group_by(["kind", "width", "height"]).aggregate([([], "count_all")]).to_pylist()
        shapes = {MediaInfo("", row["kind"], row["width"], row["height"]): row["count_all"] for row in counted}
        return Work(
            shard,
            uri,
            items=len(items),
            requests=len(requests),
            media=len(media),
            scaled_down=sum(count for info, count in shapes.items() if _is_scaled_down(family, info)),
            prompt_tokens=pc.sum(requests["prompt_tokens"]).as_py(),
            shared_tokens=round(self._share_of_shared(items) * pc.sum(requests["prompt_tokens"]).as_py()),
            max_tokens=pc.sum(requests["max_tokens"]).as_py(),
            longest=pc.max(pc.add(requests["prompt_tokens"], requests["max_tokens"])).as_py(),
            max_media=pc.max(pc.list_value_length(items["media"])).as_py(),
            max_media_tokens=max((len(family.layout(info).token_ids) for info in shapes), default=0),
        )

    def _share_of_shared(self, items: pa.Table) -> float:
        """Judged by the first few items."""
        asked: list[tuple[Request, list[MediaInfo]]] = []
        for position in range(min(len(items), _SAMPLE)):
            infos = [MediaInfo(**media) for media in items["media"][position].as_py()]
            asked += [(Request(**own), infos) for own in items["requests"][position].as_py() if own["prompt_tokens"]]
            if len(asked) >= _SAMPLE:
                break
        tokens = sum(request.prompt_tokens for request, _ in asked)
        return 1 - find_sharing(self.resolved, asked).computed_tokens / tokens if tokens else 0


def _is_scaled_down(family: Family, info: MediaInfo) -> bool:
    """Rounding a picture's sides to whole patches does not count."""
    return KINDS[info.kind].IS_PICTURE and math.prod(family.input_size(info)) < _ROUNDING * info.width * info.height


def standing(answers: pa.Table, run: str, retry_failed: bool) -> pa.Table:
    """Stored answers, without the earlier runs' failures that this run tries again."""
    again = pc.is_valid(answers["error"])
    if not retry_failed:
        again = pc.and_(again, pc.fill_null(pc.struct_field(answers["error"], "transient"), False))
    return answers.filter(pc.invert(pc.and_(again, pc.not_equal(answers["run"], run))))


def keys_to_look_up(requests_uri: str, shard: int, partitions: int) -> pa.Table:
    """A shard's request keys, and a marker that takes even a shard with no requests through the shuffles."""
    keys = pc.unique(tables.read_table(requests_uri, ["key"])["key"]).drop_null()
    table = pa.table({"key": pa.concat_arrays([keys, pa.array(["0" * 32])])})
    return tables.with_buckets(tables.with_constant(table, "shard", shard), bucket_bits(partitions))


def bucket_bits(partitions: int) -> int:
    """Eight or more key ranges a partition, which evens out their hashing."""
    return (partitions - 1).bit_length() + 3
