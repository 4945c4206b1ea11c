"""The report's time, size and memory on a synthetic output, before and after its files are published.

python -m benchmarks.report [--rows N] [--shards N] [--json]

The state is written directly, with made-up keys and answers. Rows point at real JPEG files, so thumbnails cost
what they would. DuckDB gives the floor: the same counts over the published files, with no sample and no page.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image
from skimage import data

from pipeline.config.jobfile import load_job
from pipeline.io import storage, tables
from pipeline.io.keys import hash_bytes
from pipeline.io.schemas import ANSWERS, ERROR, MEDIA, user_columns
from pipeline.planning.changes import stored_source
from pipeline.sources import discover
from pipeline.stages import output
from pipeline.state.answers import AnswerStore
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Entry, Indexed, Manifest, Published, encode_schema

TASKS = {"caption": None, "kind": ["photo", "drawing", "screenshot"]}
WIDTH, HEIGHT = 1024, 768
CHILD = """
import re, sys, pipeline.report
pipeline.report.write_report(sys.argv[1])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
QUERIES = [
    "select error.code, count(*) from parts group by all",
    "select kind, count(*) from parts group by all",
    "select caption_info.completion_tokens, count(*) from parts group by all",
    "select count(*), count(distinct key) from (select unnest(media_keys) as key from parts)",
    "select key, count(*) from (select unnest(media_keys) as key from parts) group by all order by 2 desc limit 12",
]


def write_photos(folder: Path) -> pa.Array:
    """Returns their digests."""
    digests = []
    for number, photo in enumerate((data.astronaut, data.chelsea, data.coffee, data.rocket)):
        file = io.BytesIO()
        Image.fromarray(photo()).resize((WIDTH, HEIGHT)).save(file, "JPEG", quality=90)
        storage.write_bytes(str(folder / f"{number}.jpg"), file.getvalue())
        digests.append(hash_bytes(file.getvalue()))
    return pa.array(digests)


def keys_for(numbers: np.ndarray, seed: int) -> pa.Array:
    """A key of its own for each number, spread as hashes are."""
    mixed = (numbers.astype(np.uint64) * np.uint64(4) + np.uint64(seed + 1)) * np.uint64(0x9E3779B97F4A7C15)
    digits = np.repeat(mixed.astype(">u8"), 2).tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, "S32")).cast(pa.string())


def answers_for(pictures: np.ndarray, rng: np.random.Generator) -> pa.Table:
    """Task by task. One request in a hundred fails."""
    count = len(pictures)
    words = pa.array([rng.bytes(length).hex() for length in rng.integers(1, 4, 2000)])
    lengths = rng.gamma(6, 5, count).astype(np.int32) + 1
    drawn = words.take(rng.integers(0, len(words), lengths.sum()))
    captions = pc.binary_join(pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), drawn), " ")
    shares = rng.dirichlet([5, 2, 1], count)
    errors = pa.array([None, {"code": "refused", "message": "The engine refused it.", "transient": False}], ERROR)
    own = [
        (captions, lengths, pa.nulls(count)),
        (
            pa.array(TASKS["kind"]).take(shares.argmax(1)),
            np.ones(count),
            pa.FixedSizeListArray.from_arrays(shares.ravel(), 3),
        ),
    ]
    failed = errors.take((pictures % 100 == 99).astype(int))
    stop, zeros = pa.repeat("stop", count), np.zeros(count)
    return pa.concat_tables(
        pa.table(
            [keys_for(pictures, 1 + at), text, stop, zeros, tokens, odds, failed, stop, zeros], ANSWERS.names
        ).cast(ANSWERS)
        for at, (text, tokens, odds) in enumerate(own)
    )


def write_state(folder: Path, rows: int, shards: int) -> dict[str, bytes]:
    """An output with every answer stored. Returns the files that publishing it writes, by URI."""
    rng, size = np.random.default_rng(0), rows // shards
    # A fifth of the rows repeat a picture, a few pictures very often.
    pictures = np.where(rng.random(rows) < 0.2, rng.zipf(1.3, rows) % rows, np.arange(rows)).reshape(shards, size)
    digests = write_photos(folder / "in")
    paths = pa.array([f"{number}.jpg" for number in range(len(digests))])
    for number, own in enumerate(pictures):
        pq.write_table(pa.table({"image": paths.take(own % len(paths))}), folder / f"in/{number:05}.parquet")
    job = load_job({"input": {"uri": str(folder / "in/*.parquet")}})
    state = StateFolder(str(folder / "out"))
    state.create()
    settings = {"tasks": {name: {"prompt": "Describe it.", "choices": choices} for name, choices in TASKS.items()}}
    manifest = Manifest(settings, None, stored_source(job))
    distinct = np.unique(pictures)
    answers = answers_for(distinct, rng)
    for prefix, part in tables.split_by(tables.with_buckets(answers, 3), "bucket"):
        AnswerStore(state.answers).add(part, "0", 3, prefix)

    files, found = {}, discover(job.input)
    if len(found) != shards:
        raise SystemExit(f"The input was cut into {len(found)} shards, not {shards}: choose another --shards.")
    for shard, own in zip(found, pictures, strict=True):
        places, photos = np.arange(size), own % len(paths)
        fields = [keys_for(own, 0), pa.repeat("image", size), np.full(size, WIDTH), np.full(size, HEIGHT)]
        infos = pa.StructArray.from_arrays(
            [*fields, digests.take(photos), pa.nulls(size, pa.string()), pa.nulls(size, pa.binary())], fields=MEDIA
        )
        scanned = pa.table(
            {
                "row_id": pc.binary_join_element_wise(shard.name, pa.array(places).cast(pa.string()), "#"),
                "source": pa.repeat(shard.name, size),
                "source_row": places,
                "place": places,
                "media": pa.ListArray.from_arrays(np.arange(size + 1), infos),
                "messages": pa.nulls(size, pa.large_string()),
                "input.image": paths.take(photos),
            }
        )
        at = np.searchsorted(distinct, own)
        answered = answers.take(np.concatenate([at, len(distinct) + at]))
        requests = pa.table(
            {"key": answered["key"], "place": np.tile(places, 2), "error": pa.nulls(len(answered), ERROR)}
        )
        columns = user_columns(scanned).schema
        counts = dict.fromkeys(("rows", "rows_seen", "rows_read", "media_refs"), size)
        rest = {"rows_failed": 0, "requests": len(requests), "has_prompts": False, "damage": None, "retry": False}
        indexed = Indexed(f"r{shard.name}", f"q{shard.name}", shard.name, encode_schema(columns), **counts, **rest)
        storage.write_bytes(state.index_file(indexed.scan_id), tables.to_parquet(scanned))
        storage.write_bytes(state.index_file(indexed.requests_id), tables.to_parquet(requests))
        entry = manifest.entries[shard.name] = Entry(shard, indexed)
        table = output.OutputFormat(columns, settings).join(state, indexed, answered).table
        files[storage.join(state.output, output.part_name(shard.name))] = tables.to_parquet(table)
        layout = output.layouts([entry], output.unified_columns([entry]))[shard.name]
        entry.published = Published(layout, "", size - table["error"].null_count, False)
    manifest.save(state)
    return files


def time_report(out: Path) -> dict[str, float]:
    """In a new process, start-up included."""
    started = time.perf_counter()
    peak_kib = int(subprocess.check_output([sys.executable, "-c", CHILD, str(out)]))
    seconds, page = time.perf_counter() - started, (out / "_report.html").read_bytes()
    return {
        "seconds": round(seconds, 1),
        "peak_mib": peak_kib >> 10,
        "page_mb": round(len(page) / 1e6, 2),
        "pictures": page.count(b"<img "),
    }


def time_duckdb(out: Path) -> dict[str, float]:
    started = time.perf_counter()
    duckdb.read_parquet(str(out / "part-*.parquet")).create_view("parts")
    for query in QUERIES:
        duckdb.sql(query).fetchall()
    return {"seconds": round(time.perf_counter() - started, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--shards", type=int, default=100)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        files = write_state(Path(scratch), arguments.rows // arguments.shards * arguments.shards, arguments.shards)
        results = {"unpublished": time_report(out)}
        for uri, contents in files.items():
            storage.write_bytes(uri, contents)
        results |= {"published": time_report(out), "duckdb": time_duckdb(out)}
    if arguments.json:
        print(json.dumps(results))
        return
    for name, figures in results.items():
        print(f"{name:13}" + ", ".join(f"{key} {value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
