"""The wheel and a git URL, each installed where the checkout cannot be imported."""

import zipfile
from email import message_from_bytes

import pytest

import pipeline
from tests.ops.support import ROOT, BarePython, copy_checkout, output_of
from tests.support.jobs import read_output, write_shard


@pytest.mark.slow
def test_the_wheel_holds_the_whole_package_and_its_metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        info = f"mmpipe-{pipeline.__version__}.dist-info"
        metadata = message_from_bytes(archive.read(f"{info}/METADATA"))
        assert "[vllm.general_plugins]\nmmpipe = " in archive.read(f"{info}/entry_points.txt").decode()
        assert b"Apache License" in archive.read(f"{info}/licenses/LICENSE")
    source = wheel.parent / "source"
    files = {str(path.relative_to(source)) for path in (source / "pipeline").rglob("*") if path.is_file()}
    assert "pipeline/py.typed" in files
    assert {name for name in names if not name.startswith(info)} == {
        name for name in files if "__pycache__" not in name
    }
    assert metadata["License-Expression"] == "Apache-2.0"
    assert {"vllm", "s3", "gcs", "azure"} <= set(metadata.get_all("Provides-Extra"))


@pytest.mark.ray
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_runs_the_main_job(request, tmp_path, cheap_model, source):
    if source == "git":
        repository = copy_checkout(tmp_path / "repository")
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], [*author, "commit", "--no-verify", "-m", "Copy"]):
            output_of("git", *step, cwd=repository)
    python = BarePython(tmp_path / "python")
    python.pip("install", f"git+{repository.as_uri()}" if source == "git" else request.getfixturevalue("wheel"))

    def command(name, *arguments):
        return output_of(python.bin / name, *arguments, cwd=tmp_path, env=python.environ | {"RAY_ADDRESS": "local"})

    found = command("python", "-c", "import pipeline, sys; print(pipeline.__file__, *sys.path, sep='\\n')").splitlines()
    assert found[0] == str(python.packages / "pipeline/__init__.py") and str(ROOT) not in found
    assert command("mmpipe", "--version") == f"mmpipe {pipeline.__version__}\n"

    write_shard(tmp_path / "in/a.parquet", [1, 2, 1])
    job = ["--input", "in", "--output", "out", "--model", cheap_model, "--prompt", "Describe it."]
    small = ["--set", "engine.backend=transformers", "--set", "tasks.generated_text.max_tokens=2"]
    assert "2 generated" in command("mmpipe", "run", *job, *small)
    rows = read_output(tmp_path / "out")
    assert [(row["number"], row["error"]) for row in rows] == [(1, None), (2, None), (1, None)]
    assert all(row["generated_text_info"]["completion_tokens"] for row in rows)
    assert command("mmpipe", "report", "out") == f"{tmp_path}/out/_report.html\n"
    assert rows[0]["row_id"] in (tmp_path / "out/_report.html").read_text()
