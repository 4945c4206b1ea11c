import os
import time

import psutil
import pytest

from pipeline.runners import dataflow, ray_internals
from tests.support.jobs import wait_for

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("local_ray")]


def test_a_worker_whose_task_is_cancelled_serves_no_later_run(tmp_path):
    def hang(_):
        (tmp_path / str(os.getpid())).touch()
        for _ in range(6000):
            time.sleep(0.01)

    def end_once_it_runs(_):
        if any(tmp_path.iterdir()):
            raise LookupError

    with dataflow.data_context():
        dataset = dataflow.map_blocks(dataflow.from_values([0]), dataflow.on_values, hang)
    with ray_internals.watching(dataset, end_once_it_runs), pytest.raises(LookupError):
        list(dataflow.results(dataset))
    (worker,) = (int(path.name) for path in tmp_path.iterdir())
    wait_for(lambda: not psutil.pid_exists(worker), 20)
