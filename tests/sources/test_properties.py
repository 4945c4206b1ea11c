"""Each reader returns what was written, and no mangled file gets past the declared errors."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.filters import Filter
from pipeline.config.jobfile import load_job, parse_setting
from pipeline.config.media import MediaConfig
from pipeline.errors import ConfigError, RowError, ShardError
from pipeline.media import identify
from pipeline.sources.formats import jsonscan
from pipeline.sources.patterns import expand_braces
from tests.config.test_jobfile import TEXT
from tests.media.test_audio import clip
from tests.sources.helpers import Read, b64, data_uri, jsonl, key, parquet, png, seeded, tar, write

texts = st.text(st.sampled_from(',;\t|"\\\r\n{}[] é😀a0') | st.characters(codec="utf-8", min_codepoint=1), max_size=12)
rows = st.lists(st.tuples(texts, st.integers(0, 5)), min_size=1, max_size=6)
keys = st.sampled_from(
    ["messages", "conversations", "body", "prompt", "image", "role", "from", "content", "value", "type", "text"]
) | st.sampled_from(["image_url", "url", "bytes", "stop", "max_tokens", "input", "instructions", "x"])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | texts
leaves |= st.sampled_from(["user", "human", "text", "image", "image_url", "<image>", data_uri(0)])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4))
edits = st.lists(
    st.tuples(
        st.floats(0, 1), st.integers(0, 40), st.binary(max_size=4) | st.sampled_from([b'"', b"\n", b"{", b"]", b","])
    ),
    min_size=1,
    max_size=3,
)


def dump(kind, written):
    records = [{"image": b64(png(seed)), "title": title} for title, seed in written]
    if kind in ("csv", "tsv"):
        file = io.StringIO()
        writer = csv.DictWriter(file, ["image", "title"], delimiter="," if kind == "csv" else "\t")
        writer.writeheader()
        writer.writerows(records)
        return file.getvalue().encode()
    if kind == "tar":
        return tar(
            member
            for at, (title, seed) in enumerate(written)
            for member in ((f"{at}.json", json.dumps({"title": title})), (f"{at}.png", png(seed)))
        )
    if kind == "parquet":
        return parquet(pa.Table.from_pylist(records), row_group_size=2)
    data = (json.dumps(records, indent=1) if kind == "json" else jsonl(records)).encode()
    return gzip.compress(data, mtime=0) if kind.endswith("gz") else data


def mangle(data, changes):
    for share, removed, inserted in changes:
        at = int(share * len(data.rstrip(b"\0")))
        data = data[:at] + inserted + data[at + (removed if removed % 2 else len(inserted)) :]
    return data


KINDS = ["parquet", "jsonl", "jsonl.gz", "json", "csv", "tsv", "tar"]


@pytest.mark.parametrize("kind", KINDS)
@seeded(40)
@given(written=rows)
@pytest.mark.slow
def test_each_reader_returns_what_was_written(tmp_path, monkeypatch, kind, written):
    monkeypatch.setattr(jsonscan, "CHUNK", 7 if kind == "json" else 1 << 16)
    read = Read(write(tmp_path / f"a.{kind}", dump(kind, written)))
    assert read.column("title") == [title for title, _ in written]
    assert read.keys == [[key(seed)] for _, seed in written]
    assert read.fetch() == [[png(seed)] for _, seed in written]


@seeded(30)
@given(written=rows)
def test_a_folder_returns_what_was_written(tmp_path_factory, written):
    folder = tmp_path_factory.mktemp("folder")
    for at, (_, seed) in enumerate(written):
        write(folder / f"{at}.png", png(seed))
    write(
        folder / "metadata.jsonl", jsonl({"file_name": f"{at}.png", "title": row[0]} for at, row in enumerate(written))
    )
    read = Read(folder)
    assert read.column("title") == [title for title, _ in written]
    assert read.fetch() == [[png(seed)] for _, seed in written]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@seeded(100)
@given(changes=edits)
def test_a_mangled_shard_gives_rows_or_a_shard_error(tmp_path, kind, changes):
    data = mangle(dump(kind, [(f'a "{at}",\n', at) for at in range(4)]), changes)
    try:
        read = Read(write(tmp_path / f"a.{kind}", data))
    except ShardError as error:
        assert f"a.{kind}" in str(error)
    else:
        assert [[identify(data, MediaConfig()).key for data in row] for row in read.fetch()] == read.keys
        assert parquet(read.scans[0].table)


turns = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": values}), max_size=2)


@pytest.mark.slow
@seeded(200)
@given(written=st.lists(st.dictionaries(keys, values | turns, max_size=4), min_size=1, max_size=3))
def test_any_json_row_is_one_row_with_a_part_for_each_picture(tmp_path, written):
    read = Read(write(tmp_path / "a.jsonl", jsonl(written)))
    assert len(read.rows) == len(written)
    assert parquet(read.scans[0].table)
    for messages, found in zip(read.messages, read.keys, strict=True):
        if messages:
            assert sum(part["type"] == "image" for turn in messages for part in turn["content"]) == len(found)


@seeded(200)
@given(changes=edits, setting=st.sampled_from(["tasks", "tasks.a.stop", "engine.args.a", "input.limit"]), value=texts)
def test_a_mangled_job_loads_or_is_a_config_error(tmp_path, changes, setting, value):
    try:
        job = load_job(
            write(tmp_path / "job", mangle(TEXT.encode(), changes)), dict([parse_setting(f"{setting}={value}")])
        )
    except ConfigError as error:
        assert str(error).endswith((".", "?"))
    else:
        assert job.input.uri


@seeded(100)
@given(kind=st.sampled_from(["WAV", "OGG", "FLAC"]), changes=edits)
def test_a_mangled_clip_decodes_or_is_a_row_error(kind, changes):
    data = clip(kind, 8000)
    try:
        assert identify(mangle(data[:120], changes) + data[120:], MediaConfig(max_seconds=5)).width > 0
    except RowError as error:
        assert error.code in ("undecodable", "too_large")


words = ["x", "x.x", "`a b`", "1", "'1'", "null", "[1, x]", "<", "=", "in", "not", "is", "and", "(", ")", "-", "\0"]


@seeded(300)
@given(st.lists(st.sampled_from(words), max_size=5), values)
def test_any_filter_judges_or_gives_a_declared_error(tokens, value):
    try:
        assert Filter(" ".join(tokens)).keeps({"x": value}) in (True, False)
    except (ConfigError, RowError) as error:
        assert "input.filter" in str(error)


@seeded(100)
@given(st.integers(0, 120), st.integers(0, 120), st.text("{},.a1", max_size=8))
def test_braces_expand_as_in_a_shell(first, last, tail):
    step = 1 if first <= last else -1
    assert list(expand_braces(f"s{{{first:04d}..{last:04d}}}")) == [
        f"s{n:04d}" for n in range(first, last + step, step)
    ]
    assert all(name.startswith("s") for name in expand_braces("s" + tail))
