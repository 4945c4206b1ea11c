"""A picture that takes its decoder's process with it."""

import os

import pytest

import pipeline
from tests.support.jobs import picture, read_output, write_shard

pytestmark = pytest.mark.ray

# No known file crashes today's decoders, so every process that Ray starts gets one that does.
CRASHING = """
import os, signal
from PIL import PngImagePlugin

def load_prepare(image, usual=PngImagePlugin.PngImageFile.load_prepare):
    if image.fp.getvalue() == {poison!r}:
        with open({deaths!r}, "a") as deaths:
            deaths.write("x")
        os.kill(os.getpid(), signal.SIGSEGV)
    usual(image)

PngImagePlugin.PngImageFile.load_prepare = load_prepare
"""


@pytest.fixture(scope="module")
def deaths(tmp_path_factory):
    import ray

    folder = tmp_path_factory.mktemp("crashing")
    (folder / "sitecustomize.py").write_text(CRASHING.format(poison=picture(2), deaths=str(folder / "deaths")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=1 << 30)
        yield folder / "deaths"
        ray.shutdown()


@pytest.mark.parametrize(
    "by", ["pixels", pytest.param("bytes", marks=pytest.mark.long)], ids=["while indexing", "while resizing"]
)
def test_it_costs_one_worker_and_one_row(tmp_path, job, oracle, deaths, by):
    deaths.write_text("")
    write_shard(tmp_path / "in/a.parquet", [1, 2, 3])
    summary = pipeline.run(job, set={"dedupe.by": by})
    rows = read_output(tmp_path / "out")
    assert (summary.failure, summary.rows_failed, rows.pop(1)["error"]["code"]) == (None, 1, "decoder_crashed")
    assert all(oracle.matches(row["caption"], row["number"]) for row in rows)
    assert deaths.read_text() == "xxx"  # the worker, then two children
