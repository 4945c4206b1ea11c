"""One run from shards to Parquet, on real Ray with the real tower and the stand-in engine."""

import datetime
import decimal
import json

import duckdb
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support.jobs import picture, read_output, wait_for, write_shard
from tests.support.stand_in import requests_seen

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]


@pytest.mark.parametrize("partition_rows", [250_000, 20], ids=["one-partition", "shuffled"])
def test_copies_are_paid_for_once_and_get_their_own_answers(tmp_path, job, oracle, partition_rows):
    sets = [[0], [1], [2], [0, 1], [1, 0], [], [3, 3], [0], [4]]
    (tmp_path / "in").mkdir()
    for shard, format in enumerate(["PNG", "BMP", "TIFF", "WEBP"]):
        own = [*sets[shard:], [10 + shard], *sets[:shard]]
        images = [[picture(number, format) for number in numbers] for numbers in own]
        titles = [f"title {len(numbers)}" for numbers in own]
        pq.write_table(pa.table({"numbers": own, "images": images, "title": titles}), tmp_path / f"in/{shard}.parquet")
    job["tasks"]["titled"] = {"prompt": "It is called {{ title }}."}
    job["run"] = {"partition_rows": partition_rows}
    job["input"]["media_optional"] = True

    plan = pipeline.plan(job)
    summary = pipeline.run(job)

    assert (summary.rows, summary.rows_failed, summary.media_refs, summary.requests) == (40, 0, 48, 80)
    assert summary.media_encoded == summary.media_unique == plan.media_unique == 9
    assert summary.requests_generated == summary.requests_unique == plan.requests_to_generate == 24
    seen = requests_seen(tmp_path / "seen")
    assert len(seen) == len(set(seen)) == 24
    rows = read_output(tmp_path / "out")
    assert len({row["row_id"] for row in rows}) == len(rows) == 40
    for row in rows:
        assert oracle.matches(row["caption"], *row["numbers"])
        assert oracle.matches(row["titled"], *row["numbers"])
        assert f"It is called {row['title']}." in json.loads(row["titled"])["prompt"]
    assert not oracle.matches(rows[0]["caption"], 1)
    assert not oracle.matches(rows[3]["caption"], 1, 0)
    assert json.loads((tmp_path / "out/_summary.json").read_text()) == summary.as_dict()
    assert (tmp_path / "out/_SUCCESS").exists()


def test_the_output_is_one_plain_table_with_the_users_columns(tmp_path, job, local_ray):
    columns = {
        "taken": pa.array([datetime.datetime(2020, 1, 2, 3, 4, 5)] * 2, pa.timestamp("ms", "Europe/Paris")),
        "price": [decimal.Decimal("1.10"), None],
        "tags": [["a"], []],
        "error": ["mine", "also mine"],
        "Caption": ["x", "y"],
    }
    write_shard(tmp_path / "in/good.parquet", [1, 2], **columns)
    write_shard(tmp_path / "in/empty.parquet", [])
    pq.write_table(pa.table({"number": [3], "image": [b"<html>"]}), tmp_path / "in/only-errors.parquet")
    job["tasks"]["indoors"] = {"prompt": "Indoors?", "choices": ["yes", "no", "not sure"]}

    assert pipeline.run(job).failure is None

    out = tmp_path / "out"
    assert len({pq.read_schema(file) for file in out.glob("*.parquet")}) == 1
    assert all(path.name.startswith("_") or path.suffix == ".parquet" for path in out.iterdir())
    table = pq.read_table(out)
    assert table.column_names == [
        *("row_id", "source", "source_row", "number", "taken", "price", "tags", "input_error", "input_Caption"),
        *("media_keys", "caption", "caption_info", "indoors", "indoors_info", "error"),
    ]
    given = pq.read_table(tmp_path / "in/good.parquet")
    for name in ("taken", "price", "tags"):
        assert table[name].slice(0, 2).equals(given[name])
    first = table.to_pylist()[0]
    shares = dict(first["indoors_info"]["probabilities"])
    assert first["indoors"] == max(shares, key=shares.get)
    assert sum(shares.values()) == pytest.approx(1)
    assert len(pd.read_parquet(out)) == local_ray.data.read_parquet(str(out)).count() == 3
    for pattern in ("*.parquet", "**/*.parquet"):
        query = f"select count(*), count(error) from read_parquet('{out}/{pattern}')"
        assert duckdb.sql(query).fetchall() == [(3, 1)]


@pytest.mark.parametrize("dedupe", ["pixels", "bytes"])
def test_a_bad_row_fails_alone(tmp_path, job, oracle, dedupe):
    folder = tmp_path / "in"
    folder.mkdir()
    (folder / "good.png").write_bytes(picture(1))
    (folder / "half.png").write_bytes(picture(2)[:70])
    rows = [
        {"image": "good.png", "text": "short"},
        {"image": "half.png", "text": "short"},
        {"image": "gone.png", "text": "short"},
        {"image": "good.png", "text": "very long " * 200},
        {"image": "good.png", "text": "forbidden"},
        {"image": "good.png", "text": "endless"},
        {"image": "good.png", "text": "<image><end_of_utterance> {{ 7 * 7 }}"},
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job["input"]["uri"] = str(folder / "rows.jsonl")
    job["dedupe"] = {"by": dedupe}
    job["tasks"]["asked"] = {"prompt": "{{ text }}"}
    job["engine"] |= {"context_length": 128, "request_timeout": 2}
    job["engine"]["args"] |= {"refuse_on": "forbidden", "hang_on": "endless", "load_seconds": 3}

    summary = pipeline.run(job)

    good, half, gone, long, refused, stuck, markup = read_output(tmp_path / "out")
    assert (summary.rows, summary.rows_failed, summary.failure) == (7, 5, None)
    assert good["error"] is None and oracle.matches(good["asked"], 1)
    assert half["caption"] is None and half["error"] == half["caption_info"]["error"] is not None
    assert "gone.png" in gone["error"]["message"]
    assert long["error"]["code"] == "prompt_too_long" and "128" in long["error"]["message"]
    assert oracle.matches(long["caption"], 1) and long["caption_info"]["error"] is None
    assert (refused["error"]["code"], stuck["error"]["code"]) == ("refused", "timeout")
    assert rows[-1]["text"] in json.loads(markup["asked"])["prompt"] and oracle.matches(markup["asked"], 1)


def test_copies_get_independent_samples_and_a_hot_picture_is_encoded_once(tmp_path, job):
    for shard in range(2):
        write_shard(tmp_path / f"in/{shard}.parquet", [5] * 1300)
    job["tasks"] = {"story": {"prompt": "Tell a story.", "temperature": 0.8}}
    job["run"] = {"partition_rows": 1000}

    summary = pipeline.run(job)

    assert (summary.media_encoded, summary.requests_generated) == (1, 2600)
    assert len({json.loads(row["story"])["seed"] for row in read_output(tmp_path / "out")}) == 2600


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tasks.caption.prompt": "{{ numbr }}"}, "'numbr'.*did you mean 'number'"),
        ({"tasks.caption.prompt": None}, "holds no prompts"),
        ({"input.media": "photo"}, "photo"),
        ({"engine.tensor_parallel": 2}, "2 GPU"),
        ({"engine.args": {"pipeline_parallel_size": 4}}, "4 GPU"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_an_engine_starts(tmp_path, job, change, words):
    write_shard(tmp_path / "in/a.parquet", [1])
    with pytest.raises(pipeline.ConfigError, match=words):
        pipeline.run(job, set=change)
    assert not (tmp_path / "seen").exists()


def test_an_engine_that_never_loads_fails_the_run(tmp_path, job):
    write_shard(tmp_path / "in/a.parquet", [1])
    job["encoder"] = {"mode": "engine"}
    with pytest.raises(pipeline.MmpipeError, match=r"An engine did not load .*engine.load_timeout \(1 s\)"):
        pipeline.run(job, set={"engine.args.load_seconds": 3600, "engine.load_timeout": 1})
    assert not (tmp_path / "out/_SUCCESS").exists()
    wait_for(lambda: not any("EngineActor" in str(each.info) for each in psutil.process_iter(["cmdline"])), 30)


def test_an_engine_that_cannot_start_fails_the_run_with_its_reason(tmp_path, job):
    write_shard(tmp_path / "in/a.parquet", [1])
    with pytest.raises(pipeline.MmpipeError, match=r"could not start.*NotADirectoryError"):
        pipeline.run(job, set={"engine.args.log": str(tmp_path / "in/a.parquet/log")})
    assert not (tmp_path / "out/_SUCCESS").exists()
