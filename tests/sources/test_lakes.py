"""Delta Lake, Iceberg and Lance tables, written by their own libraries wherever those can."""

import base64
import dataclasses
import json
import shutil
import struct
import sys
import uuid

import deltalake
import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pyroaring
import pytest
from pyiceberg.catalog import MetastoreCatalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import load_file_io
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import UNPARTITIONED_PARTITION_SPEC
from pyiceberg.serializers import ToOutputFile
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.table.update import update_table_metadata
from pyiceberg.typedef import Record

from pipeline.errors import ConfigError, ShardError
from pipeline.io import storage
from pipeline.sources import base, discover, discovery
from pipeline.sources.lakes.files import store_options
from tests.sources.helpers import Read, key, make_job, parquet, png, write
from tests.support.local import run_locally


def rows(*ids, **columns):
    return pa.table({"id": pa.array(ids, pa.int64()), "image": [png(at) for at in ids], **columns})


def live(uri, **settings):
    """The ids of the input's rows, once each has been seen to get its own picture in both passes."""
    read = Read(uri, **settings)
    ids = read.column("id")
    assert read.keys == [[key(at)] for at in ids]
    assert read.fetch() == [[png(at)] for at in ids]
    return sorted(ids)


class FolderCatalog(NoopCatalog):
    """Writes numbered metadata files, as catalogs do, and keeps the pointer to the current one to itself."""

    def commit_table(self, table, requirements, updates):
        metadata = update_table_metadata(table.metadata, updates, metadata_location=table.metadata_location)
        return CommitTableResponse(metadata=metadata, metadata_location=self.save(metadata, table.io))

    def save(self, metadata, io):
        self.number = getattr(self, "number", -1) + 1
        location = f"{metadata.location}/metadata/{self.number:05d}-{uuid.uuid4()}.metadata.json"
        ToOutputFile.table_metadata(metadata, io.new_output(location))
        return location


def iceberg(uri, schema):
    catalog, io = FolderCatalog("test"), load_file_io({"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"})
    schema = MetastoreCatalog._convert_schema_if_needed(schema)
    metadata = new_table_metadata(schema, UNPARTITIONED_PARTITION_SPEC, UNSORTED_SORT_ORDER, str(uri), {})
    return Table(("test", "table"), metadata, catalog.save(metadata, io), io, catalog)


class Lake:
    def __init__(self, kind, uri):
        self.kind, self.uri, self.options = kind, uri, store_options(uri)
        self.table = iceberg(uri, rows(0).schema) if kind == "iceberg" else None

    def append(self, table):
        if self.kind == "delta":
            deltalake.write_deltalake(self.uri, table, mode="append", storage_options=self.options)
        elif self.kind == "lance":
            self.table = lance.write_dataset(table, self.uri, mode="append", storage_options=self.options)
        else:
            self.table.append(table)

    def delete(self, condition):
        (self.table or deltalake.DeltaTable(self.uri, storage_options=self.options)).delete(condition)


@pytest.fixture(params=["delta", "iceberg", "lance"])
def kind(request):
    return request.param


@pytest.fixture
def lake(kind, tmp_path):
    lake = Lake(kind, str(tmp_path / "in/my table"))
    lake.append(rows(1, 2, 3))
    lake.append(rows(4))
    lake.delete("id = 2")
    return lake


def test_only_live_rows_are_read_however_the_table_is_reached(lake, tmp_path):
    (tmp_path / "link").symlink_to(lake.uri)
    suffix = "lance" if lake.kind == "lance" else "parquet"
    inner = lake.uri if lake.kind == "delta" else f"{lake.uri}/data"
    for uri in (lake.uri, tmp_path / "in", tmp_path / "link", tmp_path / f"in/**/*.{suffix}", f"{inner}/*.{suffix}"):
        assert live(uri) == [1, 3, 4]
    assert live(lake.uri, format=lake.kind) == [1, 3, 4]


@pytest.mark.s3
def test_a_table_in_a_bucket(kind, store):
    lake = Lake(kind, f"{store.uri}/{kind}")
    lake.append(rows(1, 2, 3))
    lake.delete("id = 2")
    assert live(lake.uri) == [1, 3]


@pytest.fixture
def job(lake, tmp_path, cheap_model):
    return {
        "input": {"uri": lake.uri},
        "output": {"uri": str(tmp_path / "out")},
        "model": {"name": str(cheap_model)},
        "engine": {"backend": "transformers"},
        "tasks": {"caption": {"prompt": "Describe it.", "max_tokens": 2}},
    }


@pytest.mark.slow
def test_an_append_or_a_delete_answers_no_old_row_again(lake, job):
    before = discover(make_job(lake.uri).input)
    assert run_locally(job)[0].requests_generated == 3
    lake.append(rows(5))
    after = discover(make_job(lake.uri).input, before)
    assert {(shard.name, shard.version) for shard in before} < {(shard.name, shard.version) for shard in after}
    lake.delete("id = 1")
    summary, output = run_locally(job)
    assert (summary.requests_generated, sorted(row["id"] for row in output)) == (1, [3, 4, 5])


@pytest.mark.parametrize("many", [200, 1])
def test_a_tables_files_have_one_origin_before_and_after_they_are_rewritten(lake, tmp_path, monkeypatch, many):
    monkeypatch.setattr(discovery, "MANY_FILES", many)
    config = make_job(tmp_path / "in").input
    before = discover(config)
    lake.delete("id = 1")
    after = discover(config, before)
    assert set(map(discovery.origins(after), before + after)) == {"my table/"}


@pytest.mark.parametrize("kind", ["delta", "lance"])
@pytest.mark.slow
def test_a_compaction_removes_no_row_and_answers_none_again(lake, job):
    run_locally(job)
    if lake.kind == "delta":
        deltalake.DeltaTable(lake.uri).optimize.compact()
    else:
        lake.table.optimize.compact_files()
    summary, output = run_locally(job)
    assert (summary.requests_generated, summary.rows_removed) == (0, 0)
    assert sorted(row["id"] for row in output) == [1, 3, 4]


def test_a_live_file_that_is_gone_fails_by_name(lake):
    shard = discover(make_job(lake.uri).input)[0]
    storage.remove([shard.uri])
    with pytest.raises(ShardError, match=shard.name):
        Read(lake.uri)


def test_a_missing_library_is_named(lake, monkeypatch):
    monkeypatch.delitem(sys.modules, f"pipeline.sources.lakes.{lake.kind}", raising=False)
    for name in ("deltalake", "pyiceberg.table", "lance"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ConfigError, match=rf"pip install 'mmpipe\[{lake.kind}\]'"):
        Read(lake.uri)


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (".hoodie/hoodie.properties", "is a Hudi table"),
        ("snapshot/snapshot-1", "is a Paimon table"),
        ("main/t/ducklake-0198.parquet", "is a DuckLake table"),
        ("metadata/v1.metadata.json", "Iceberg table .* cannot be read"),
        (f"_delta_log/{0:020d}.json", "Delta Lake table .* cannot be read"),
    ],
)
def test_other_tables_and_broken_logs_are_refused_by_name(tmp_path, marker, message):
    write(tmp_path / "t/day=1/a.parquet", parquet(rows(1)))
    write(tmp_path / "t" / marker, "{}")
    with pytest.raises(ConfigError, match=message):
        Read(tmp_path)


def test_a_plain_folder_is_not_a_table(tmp_path):
    write(tmp_path / "data/a.parquet", parquet(rows(1)))
    write(tmp_path / "metadata/notes.txt", "about")
    assert live(tmp_path) == live(tmp_path / "data") == [1]
    with pytest.raises(ConfigError, match="not such a table"):
        Read(tmp_path, format="delta")


def test_a_delta_table_that_was_only_added_to_gives_the_shards_of_its_files(tmp_path):
    deltalake.write_deltalake(tmp_path, rows(1, 2, 3, day=["a b/c", None, "x"]), partition_by=["day"])
    read = Read(tmp_path)
    assert dict(zip(read.column("id"), read.column("day"), strict=True)) == {1: "a b/c", 2: None, 3: "x"}
    shutil.rmtree(tmp_path / "_delta_log")
    assert Read(tmp_path).shards == [dataclasses.replace(shard, detail={}) for shard in read.shards]


def test_one_partition_of_a_delta_table(tmp_path):
    deltalake.write_deltalake(tmp_path, rows(1, 2, 3, day=[1, 1, 2]), partition_by=["day"])
    deltalake.DeltaTable(tmp_path).delete("id = 1")
    assert live(tmp_path / "day=1") == live(tmp_path, exclude=["day=2"]) == live(tmp_path, filter="day < 2") == [2]


def test_delta_column_mapping(tmp_path):
    table = rows(1, 2, day=[7, 8], tags=[[{"word": "red"}], None])
    deltalake.write_deltalake(tmp_path, table, partition_by=["day"], configuration={"delta.columnMapping.mode": "name"})
    assert live(tmp_path) == [1, 2]
    assert sorted(Read(tmp_path).columns, key=lambda row: row["id"]) == [
        {"id": 1, "tags": [{"word": "red"}], "day": "7"},
        {"id": 2, "tags": None, "day": "8"},
    ]


def test_a_delta_deletion_vector_keeps_the_other_rows_ids(tmp_path, monkeypatch):
    folder, settings = tmp_path / "my table", {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(folder, rows(*range(6), day=["a b"] * 6), partition_by=["day"], configuration=settings)
    monkeypatch.setattr(base, "SHARD_ROWS", 3)
    monkeypatch.setattr(base, "SHARD_BYTES", 100_000)
    before = Read(folder)
    # The library reads deletion vectors but does not write them. This is the protocol's inline form, in Z85.
    vector = struct.pack("<IQI", 1681511377, 1, 0) + pyroaring.BitMap([1, 4]).serialize()
    z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    b85 = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
    inline = base64.b85encode(vector, pad=True).decode().translate(str.maketrans(b85, z85))
    actions = map(json.loads, (folder / f"_delta_log/{0:020d}.json").read_text().splitlines())
    (add,) = (action["add"] for action in actions if "add" in action)
    add["deletionVector"] = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(vector), "cardinality": 2}
    remove = {"path": add["path"], "deletionTimestamp": 1, "dataChange": True}
    write(folder / f"_delta_log/{1:020d}.json", f"{json.dumps({'remove': remove})}\n{json.dumps({'add': add})}\n")
    after = Read(folder)
    assert live(folder) == [0, 2, 3, 5]
    assert [row["row_id"] for row in after.rows] == [before.rows[at]["row_id"] for at in (0, 2, 3, 5)]
    assert len(after.shards) == 2
    assert after.shards[0].version != before.shards[0].version


def add_delete_file(table, content, columns):
    """The library reads delete files but does not write them."""
    path = f"{table.location()}/data/{uuid.uuid4()}-deletes.parquet"
    pq.write_table(pa.table(columns), path)
    file = DataFile.from_args(
        content=content,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=1,
        file_size_in_bytes=storage.describe(path).size,
    )
    file.spec_id = 0
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def test_iceberg_delete_files(tmp_path):
    table = iceberg(tmp_path, rows(0).schema)
    table.append(rows(1, 2, 3))
    (task,) = table.scan().plan_files()
    add_delete_file(table, DataFileContent.POSITION_DELETES, {"file_path": [task.file.file_path], "pos": [1]})
    assert live(tmp_path) == table.scan().to_arrow()["id"].to_pylist() == [1, 3]
    add_delete_file(table, DataFileContent.EQUALITY_DELETES, {"id": [1]})
    with pytest.raises(ConfigError, match=r"Iceberg table .*equality deletes"):
        Read(tmp_path)


def test_iceberg_columns_that_were_renamed_dropped_or_added_again(tmp_path):
    first = rows(1, note=["old"], shot=[{"iso": 100, "lens": "wide"}], day=["Monday"])
    table = iceberg(tmp_path, first.schema)
    table.append(first)
    table.add_files([str(write(tmp_path / "data/imported.parquet", parquet(rows(3, shot=[{"iso": 9}]))))])
    table.update_spec().add_identity("day").commit()
    table.update_schema().rename_column("shot.iso", "speed").delete_column("shot.lens").delete_column("note").commit()
    table.update_schema().union_by_name(pa.schema({"note": pa.string()})).commit()
    table.append(rows(2, shot=[{"speed": 200}], day=["Friday"], note=["new"]))
    expected = table.scan().to_arrow().drop_columns("image").sort_by("id").to_pylist()
    assert (
        sorted(({"note": None, "day": None} | row for row in Read(tmp_path).columns), key=lambda row: row["id"])
        == expected
    )
    assert [(row["note"], row["shot"]["speed"]) for row in expected] == [(None, 100), ("new", 200), (None, 9)]
    assert live(tmp_path) == [1, 2, 3]


def test_which_iceberg_metadata_is_current(tmp_path):
    table = iceberg(tmp_path, rows(0).schema)
    table.append(rows(1))
    earlier = table.metadata_location
    table.append(rows(2))
    assert (live(tmp_path), live(earlier)) == ([1, 2], [1])
    shutil.copy(earlier, tmp_path / f"metadata/00002-{uuid.uuid4()}.metadata.json")
    with pytest.raises(ConfigError, match="could be current"):
        Read(tmp_path)
    shutil.copy(earlier, tmp_path / "metadata/v1.metadata.json")
    write(tmp_path / "metadata/version-hint.text", "1\n")
    assert live(tmp_path) == [1]


@pytest.mark.parametrize("as_blobs", [False, True])
def test_a_large_lance_fragment_is_split_and_keeps_its_row_ids(tmp_path, monkeypatch, as_blobs):
    image = pa.field("image", pa.large_binary(), metadata={"lance-encoding:blob": "true"} if as_blobs else None)
    table = rows(*range(200)).cast(pa.schema([("id", pa.int64()), image]))
    lance.write_dataset(table, tmp_path, data_storage_version="2.1").delete("id % 3 = 0")
    monkeypatch.setattr(base, "SHARD_ROWS", 150)
    monkeypatch.setattr(base, "SHARD_BYTES", 1 << 20)
    read, kept = Read(tmp_path), [at for at in range(200) if at % 3]
    assert len(read.shards) == 2
    assert [row["source_row"] for row in read.rows] == live(tmp_path) == kept
    assert read.fetch(slice(None, None, 90)) == [[png(kept[at])] for at in (0, 90, 100)]
