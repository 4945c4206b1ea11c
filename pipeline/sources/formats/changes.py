"""What a table's log has changed about one of its Parquet files, without writing the file again."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from pipeline.sources.columns import with_constants


@dataclass(frozen=True)
class Changes:
    """Its fields are JSON values, since they are stored with the shard."""

    deleted: str = ""  # a packed bit for each row, from `pack_deleted`
    # The table's name for each field, by `#` and its id or by its stored path. Any other field has been dropped.
    names: Mapping[str, str] | None = None
    constants: Mapping[str, str | None] = field(default_factory=dict)  # partitions that the file's path does not give

    def live(self, places: Sequence[int]) -> Sequence[int]:
        if not self.deleted:
            return places
        bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(self.deleted)), np.uint8))
        return [place for place in places if place >= len(bits) or not bits[place]]

    def name_of(self, stored: pa.Field, above: str = "") -> str | None:
        if self.names is None:
            return stored.name
        number = (stored.metadata or {}).get(b"PARQUET:field_id")
        by_id = number is not None and any(key.startswith("#") for key in self.names)
        return self.names.get(f"#{number.decode()}" if by_id and number else above + stored.name)

    def apply_to_schema(self, schema: pa.Schema) -> pa.Schema:
        if self.names is None and not self.constants:
            return schema
        return self.apply(pa.record_batch([pa.nulls(0, each.type) for each in schema], schema=schema)).schema

    def apply(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if self.names is not None and batch.num_columns:
            columns = self._rename_each(batch.schema, batch.columns, "")
            batch = pa.record_batch(columns) if columns else batch.select([])
        return with_constants(batch, self.constants)

    def _rename_each(self, fields: Sequence[pa.Field], arrays: Sequence[pa.Array], above: str) -> dict[str, pa.Array]:
        return {
            name: self._rename_inside(array, f"{above}{stored.name}.")
            for stored, array in zip(fields, arrays, strict=True)
            if (name := self.name_of(stored, above)) is not None
        }

    def _rename_inside(self, array: pa.Array, above: str) -> pa.Array:
        if isinstance(array, pa.StructArray):
            inner = self._rename_each(array.type, array.flatten(), above)
            if not inner:
                return pa.nulls(len(array))
            return pa.StructArray.from_arrays(list(inner.values()), list(inner), mask=array.is_null())
        if isinstance(array, pa.MapArray):
            keys, items = (self._rename_inside(part, above) for part in (array.keys, array.items))
            return pa.MapArray.from_arrays(array.offsets, keys, items, mask=array.is_null())
        if isinstance(array, pa.ListArray | pa.LargeListArray):
            return type(array).from_arrays(
                array.offsets, self._rename_inside(array.values, above), mask=array.is_null()
            )
        return array


def pack_deleted(rows: np.ndarray) -> str:
    """From the numbers of the deleted rows."""
    if not len(rows):
        return ""
    bits = np.zeros(int(rows.max()) + 1, bool)
    bits[rows] = True
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()
