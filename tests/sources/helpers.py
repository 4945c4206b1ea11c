"""Write small inputs, and read them the way a run does."""

import base64
import functools
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import HealthCheck, settings
from PIL import Image

from pipeline.config.jobfile import load_job
from pipeline.config.media import MediaConfig
from pipeline.io.schemas import USER_PREFIX
from pipeline.media import identify
from pipeline.records import MediaInfo
from pipeline.sources import discover
from pipeline.stages.scan import fetch_media, scan_shard


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


def pixels(seed, width=8, height=6):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


@functools.cache
def png(seed):
    return encode(pixels(seed))


@functools.cache
def key(seed):
    return identify(png(seed), MediaConfig()).key


def b64(data):
    return base64.b64encode(data).decode()


def data_uri(seed):
    return f"data:image/png;base64,{b64(png(seed))}"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(table), file, **options)
    return file.getvalue()


def tar(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members:
            data = content if isinstance(content, bytes) else content.encode()
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


def make_job(uri, overrides=None, **input_settings):
    return load_job({"input": {"uri": str(uri), **input_settings}, "output": {"uri": "unused"}}, overrides or {})


class Read:
    """An input, discovered and scanned."""

    def __init__(self, uri, overrides=None, staging=None, **input_settings):
        self.job = make_job(uri, overrides, **input_settings)
        self.staging = staging and str(staging)
        self.shards = discover(self.job.input, media=self.job.media)
        self.scans = [scan_shard(shard, self.job, staging=self.staging) for shard in self.shards]
        self.rows = [row for scan in self.scans for row in scan.table.to_pylist()]
        self.damage = [scan.damage for scan in self.scans if scan.damage]
        self.keys = [[media["key"] for media in row["media"]] for row in self.rows]
        self.codes = [row["error"] and row["error"]["code"] for row in self.rows]
        self.errors = [row["error"]["message"] for row in self.rows if row["error"]]
        self.messages = [row["messages"] and json.loads(row["messages"]) for row in self.rows]
        self.columns = [
            {name.removeprefix(USER_PREFIX): value for name, value in row.items() if name.startswith(USER_PREFIX)}
            for row in self.rows
        ]

    def column(self, name):
        return [row.get(name) for row in self.columns]

    def fetch(self, part=slice(None)):
        """The encoded media of that part of each shard's rows, read again."""
        fetched = []
        for shard, scan in zip(self.shards, self.scans, strict=True):
            rows = scan.table.select(["place", "media"]).to_pylist()[part]
            wanted = {row["place"]: [MediaInfo(**media) for media in row["media"]] for row in rows}
            found = list(fetch_media(shard, self.job, wanted, self.staging))
            assert [place for place, _ in found] == [row["place"] for row in rows] == sorted(wanted)
            fetched += [contents for _, contents in found]
        return fetched
