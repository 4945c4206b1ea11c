"""A rerun mends the prompts that an earlier release worded wrongly, and pays for no others."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.sources import discovery
from pipeline.stages import index
from pipeline.tasks import sandbox
from tests.support.jobs import picture, stand_in_job, write_shard
from tests.support.local import run_locally


def test_only_the_misworded_rows_are_asked_again(tmp_path, cheap_model, monkeypatch):
    write_shard(tmp_path / "in/a.parquet", [1, 2], weight=[1.5, float("nan")])
    job = stand_in_job(tmp_path, cheap_model, tasks={"a": {"prompt": "Weight {{ weight | default('?') }}."}})
    with monkeypatch.context() as released:
        released.setattr(index, "PROMPT_RULES", 0)
        released.setattr(sandbox, "readable", lambda value: "nan" if value != value else value)
        _, before = run_locally(job)
    assert "Weight nan." in before[1]["a"]
    summary, after = run_locally(job)
    assert (summary.requests_generated, after[0]) == (1, before[0])
    assert "Weight ?." in after[1]["a"]
    assert run_locally(job)[0].seconds["index"] == 0


def test_a_run_names_the_labels_of_bundled_files_and_warns_of_single_braces(tmp_path, cheap_model, monkeypatch, capfd):
    monkeypatch.setattr(discovery, "MANY_FILES", 1)
    features = {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (tmp_path / "in").mkdir()
    for label in (0, 1):
        table = pa.table({"image": [picture(label + 1)], "label": [label]}, metadata=metadata)
        pq.write_table(table, tmp_path / f"in/{label}.parquet")
    _, rows = run_locally(stand_in_job(tmp_path, cheap_model, tasks={"a": {"prompt": "A {{ label }}? {label}"}}))
    assert len(list((tmp_path / "out").glob("*.parquet"))) == 1
    assert "A cat?" in rows[0]["a"] and "A dog?" in rows[1]["a"]
    assert capfd.readouterr().err.count("use double braces") == 1
