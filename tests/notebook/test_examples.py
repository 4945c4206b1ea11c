"""The example notebooks, in a real kernel, with real SmolVLM weights."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from pipeline.config.jobfile import load_job

pytestmark = [pytest.mark.ray, pytest.mark.weights]


def execute(name, folder):
    """What the cells display."""
    notebook = nbformat.read(Path(__file__).parents[2] / f"jobs/{name}.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    return [output["data"] for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]


@pytest.mark.vllm
def test_explore_and_caption(tmp_path):
    first, second, _ = execute("explore_and_caption", tmp_path)
    assert "0 failed; 4 media encoded, 4 requests generated" in first["text/plain"]
    assert "0 failed; 0 media encoded, 4 requests generated" in second["text/plain"]
    assert second["text/html"].count("<img ") == 5 and second["text/html"].count(" cat") >= 2
    job = load_job(tmp_path / "out/caption.yaml")
    assert (job.tasks["caption"].max_tokens, job.model.max_tiles, job.input.uri) == (30, 1, "s3://bucket/photos/")


def test_label_and_filter(tmp_path):
    result, table, kept = execute("label_and_filter", tmp_path)
    assert "0 failed; 4 media encoded, 12 requests generated" in result["text/plain"]
    assert "{'subject': 'cat'}" in table["text/plain"] and kept["text/plain"] == "['cat']"
