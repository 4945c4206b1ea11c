"""A result, passed back as the data of the next call."""

import shutil

import pytest
from PIL import Image

from pipeline.errors import ConfigError
from pipeline.notebook.data import stage
from pipeline.notebook.result import Result
from tests.sources.helpers import Read, key, pixels, png, write
from tests.support.local import run_locally


def result_of(source, session):
    summary, _ = run_locally({"input": {"uri": str(source)}, "output": {"uri": str(session / "out")}})
    result = Result(summary, summary.output, stays=False)
    shutil.rmtree(session)
    return result


def test_a_folders_rows_keep_their_pictures_and_columns(tmp_path):
    for name, content in (("a.png", png(0)), ("b.png", b"junk"), ("c.png", png(2))):
        write(tmp_path / "photos" / name, content)
    result = result_of(tmp_path / "photos", tmp_path / "session")
    stage(result, str(tmp_path / "next"), None)
    read = Read(tmp_path / "next")
    assert (read.keys, read.codes) == ([[key(0)], [], [key(2)]], [None, "undecodable", None])
    assert read.column("file_name") == ["a.png", "b.png", "c.png"]

    write(tmp_path / "photos/a.png", png(5))
    with pytest.raises(ConfigError, match=r"a\.png"):
        stage(result, str(tmp_path / "next"), None)


def test_pictures_from_memory_outlast_their_session(tmp_path):
    stage([Image.fromarray(pixels(seed)) for seed in range(70)], str(tmp_path / "session/in"), None)
    result = result_of(tmp_path / "session/in", tmp_path / "session")
    stage(result, str(tmp_path / "next"), None)
    assert Read(tmp_path / "next").keys == [[key(seed)] for seed in range(70)]
    with pytest.raises(ConfigError, match="pass the Result itself"):
        stage(result.to_pandas(), str(tmp_path / "next"), None)
