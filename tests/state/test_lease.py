import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from pipeline.errors import OutputBusyError
from pipeline.state import lease
from pipeline.state.folder import StateFolder
from pipeline.state.lease import Lease, live_holder


@pytest.fixture
def state(tmp_path):
    return StateFolder(str(tmp_path))


@pytest.fixture
def other_hosts(monkeypatch):
    """Every process looks as if it ran somewhere else."""
    counter = iter(range(10**6))
    monkeypatch.setattr(lease, "_process_space", lambda: str(next(counter)))


def test_a_second_run_is_turned_away_until_the_first_ends(state):
    with Lease(state, 600, lambda: "half way"):
        assert live_holder(state)["progress"] == "half way"
        with pytest.raises(OutputBusyError), Lease(state, 600):
            pass
    assert live_holder(state) is None
    with Lease(state, 600) as claim:
        assert claim.number == 2


def test_a_dead_run_on_this_host_is_taken_over_without_waiting(state, monkeypatch):
    script = (
        "import os, sys; from pipeline.state import folder, lease;"
        "lease.Lease(folder.StateFolder(sys.argv[1]), 3600).__enter__(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, state.output]).returncode == 9
    monkeypatch.setattr(lease.time, "sleep", None)
    with Lease(state, 3600) as claim:
        assert claim.number == 2


@pytest.mark.usefixtures("other_hosts")
def test_a_remote_holder_lives_while_it_renews(state):
    with Lease(state, 3), pytest.raises(OutputBusyError), Lease(state, 3):
        pass


@pytest.mark.usefixtures("other_hosts")
def test_a_silent_remote_holder_loses_the_lease_and_knows_it(state, monkeypatch):
    silent = Lease(state, 0.3)
    monkeypatch.setattr(silent._renewer, "start", lambda: None)
    lost = silent.__enter__()
    with Lease(state, 60) as claim:
        claim.verify()
        lease.storage.write_bytes(lost.uri, silent._record())  # it wakes up and renews
        claim.verify()
        with pytest.raises(OutputBusyError, match="publishes nothing"):
            lost.verify()


def test_one_of_many_contenders_wins(state, tmp_path):
    with ExitStack() as held:

        def contend(_):
            try:
                return held.enter_context(Lease(state, 600))
            except OutputBusyError:
                return None

        with ThreadPoolExecutor(8) as pool:
            [claim] = filter(None, pool.map(contend, range(8)))
        assert not json.loads((tmp_path / f"_state/lease/{claim.number}.json").read_text())["released"]


def test_a_live_process_that_could_not_release_its_lease_loses_it_in_time(state, tmp_path):
    with Lease(state, 0.3) as claim:
        record = json.loads((tmp_path / "_state/lease/1.json").read_text())
    parent = lease.psutil.Process().parent()
    record |= {"pid": parent.pid, "started": lease._start_time(parent), "renewed": record["renewed"] - 1}
    lease.storage.write_bytes(claim.uri, json.dumps(record).encode())
    assert live_holder(state) is None
    with Lease(state, 60) as claim:
        assert claim.number == 2
