"""Jobs of several waves, on real Ray Data."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import pipeline
from pipeline.driver.planner import Planner
from tests.support.jobs import picture, read_output, wait_for, write_shard
from tests.support.stand_in import requests_seen

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]


def test_one_engine_answers_every_wave_and_copies_in_waiting_waves_are_paid_once(tmp_path, job, oracle, monkeypatch):
    for shard in range(11):
        write_shard(tmp_path / f"in/{shard:02}.parquet", [shard, shard + 1, 99])
    tickets, waves, group = tmp_path / "tickets", [], Planner.group
    tickets.mkdir()  # so that the engine answers nothing until the last wave is planned

    def watch(planner, entries, folder, under_way, model):
        waves.append((len(entries), len(under_way)))
        work = group(planner, entries, folder, under_way, model)
        if len(waves) == 4:
            tickets.rmdir()
        return work

    monkeypatch.setattr(Planner, "group", watch)
    summary = pipeline.run(job, set={"run.wave_shards": 1, "engine.args.tickets": str(tickets)})

    assert waves == [(1, 0), (2, 1), (3, 3), (5, 6)]
    assert summary.requests_generated == len(requests_seen(tmp_path / "seen")) == summary.media_encoded == 13
    assert summary.engine_loads == len(list((tmp_path / "seen").iterdir())) == 1
    rows = read_output(tmp_path / "out")
    assert len(rows) == 33 and all(oracle.matches(row["caption"], row["number"]) for row in rows)


@pytest.mark.long
def test_a_later_wave_that_outgrows_the_engine_loads_it_again(tmp_path, job, oracle):
    write_shard(tmp_path / "in/b.parquet", [2], **{f"image_{at}": [picture(2)] for at in range(2, 10)})
    write_shard(tmp_path / "in/a.parquet", [1], **{f"image_{at}": pa.nulls(1, pa.binary()) for at in range(2, 10)})

    summary = pipeline.run(job, set={"run.wave_shards": 1})

    first, second = read_output(tmp_path / "out")
    assert (summary.engine_loads, summary.requests_generated) == (2, 2)
    assert oracle.matches(first["caption"], 1) and oracle.matches(second["caption"], *[2] * 9)


@pytest.mark.timeout(180)
def test_a_job_goes_on_beside_more_datasets_than_there_are_cpus(tmp_path, job, local_ray):
    write_shard(tmp_path / "in/a.parquet", [1, 2])
    waiting = local_ray.data.range(1).map(lambda row: wait_for((tmp_path / "done").exists) and row, num_cpus=0)
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(waiting.limit(1).take_all) for _ in range(2)]
        try:
            assert pipeline.run(job).requests_generated == 2
            assert not any(other.done() for other in others)
        finally:
            (tmp_path / "done").touch()
