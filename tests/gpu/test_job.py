"""A whole job on Ray Data, whose engine and encoder are killed while it runs."""

import time
from contextlib import suppress

import psutil

from pipeline.report.status import read_status
from tests.gpu.support import (
    KIND,
    MARKS,
    ON_CPU,
    actors,
    assert_rows_match,
    on_transformers,
    printed,
    ratings,
    small_job,
    start,
)
from tests.support.jobs import read_output

pytestmark = MARKS

ROWS = 96


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_job_outlives_its_engine_and_its_encoder(folder, private_ray):
    job = small_job(folder, "smolvlm", ROWS)
    job["tasks"] = KIND | {"caption": {"prompt": "Describe the photo.", "max_tokens": 2 if ON_CPU else 24}}
    # A slow engine and a short queue leave work for both. The lease carries the progress that `status` shows.
    job["engine"]["args"]["max_num_seqs"] = 2
    job["run"] = {"queue_mib": 4, "lease_seconds": 6}
    driver = start(folder, "run", job)

    def until(what, condition):
        print(f"Waiting until {what}.")
        while not (found := condition()):
            assert driver.poll() is None, f"The job ended with status {driver.returncode} before {what}."
            time.sleep(0.2)
        return found

    until("its engine ran", lambda: actors("EngineActor"))
    until("it was under way", lambda: "left" in (read_status(job["output"]["uri"], 1).progress or ""))
    engines, encoders = actors("EngineActor"), actors("EncoderActor")
    assert len(engines) == len(encoders) == 1, (engines, encoders)
    holding_the_card = [child for engine in engines for child in engine.children(recursive=True)]
    for process in engines | encoders:
        process.kill()
    until("its encoder came back", lambda: actors("EncoderActor") - encoders)
    until("its engine came back", lambda: actors("EngineActor") - engines)
    reference = on_transformers(folder, job, KIND)

    assert driver.wait() == 0
    summary, rows = printed(folder), read_output(folder / "out")
    assert (summary["engine"], summary["encoder_mode"], summary["rows_failed"]) == ("vllm", "pool", 0)
    assert [row["number"] for row in rows] == list(range(ROWS))
    assert all(row["caption_info"]["completion_tokens"] for row in rows)
    assert_rows_match(ratings(rows, "kind"), ratings(reference, "kind"))
    assert holding_the_card and all(map(has_ended, holding_the_card)), holding_the_card
    assert summary["engine_loads"] == 2
