"""Merging answer files, so that look-ups stay cheap as they pile up."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.io import tables
from pipeline.io.schemas import ANSWERS
from pipeline.runners import dataflow
from pipeline.state.answers import AnswerFile, AnswerStore, new_set_id

_FILES_PER_TASK = 64


@dataclass(frozen=True)
class _Merge:
    store: AnswerStore
    set_id: str
    bits: int
    only_used: bool

    def read(self, source: list[AnswerFile] | str) -> pa.Table:
        """Answer files, or a table of requests, whose keys mark the answers in use."""
        if isinstance(source, str):
            keys = pc.unique(tables.read_table(source, ["key"])["key"]).drop_null()
            rows = pa.table([keys, *(pa.nulls(len(keys), field.type) for field in list(ANSWERS)[1:])], ANSWERS)
        else:
            rows = pa.concat_tables(tables.in_threads(self.store.read, source))
        return tables.with_buckets(rows, self.bits)

    def write(self, rows: pa.Table) -> list[int]:
        is_mark = pc.is_null(rows["run"])
        answers = rows.filter(pc.invert(is_mark))
        if self.only_used:
            answers = answers.filter(pc.is_in(answers["key"], rows["key"].filter(is_mark).combine_chunks()))
        return [
            self.store.add(own, self.set_id, self.bits, bucket) for bucket, own in tables.split_by(answers, "bucket")
        ]


def merge_answers(
    store: AnswerStore, files: list[AnswerFile], partition_rows: int, used_by: list[str] | None = None
) -> int:
    """Replace the files by one set, and return its answers' count. `used_by` keeps only these tables' keys."""
    if not files:
        return 0
    partitions = dataflow.partitions_for(sum(file.rows for file in files), partition_rows)
    merge = _Merge(store, new_set_id(), (partitions - 1).bit_length(), used_by is not None)
    small = [file for file in files if file.rows * _FILES_PER_TASK <= partition_rows]
    sources: list[object] = [small[start : start + _FILES_PER_TASK] for start in range(0, len(small), _FILES_PER_TASK)]
    sources += [[file] for file in set(files) - set(small)]
    kept = sum(dataflow.exchange([*sources, *(used_by or ())], merge.read, [("bucket", merge.write)], partitions))
    store.remove(files)
    return kept
