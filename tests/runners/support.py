import time

from ray.data._internal.execution.execution_callback import ExecutionCallback

from pipeline.runners import dataflow
from tests.support.jobs import read_output, save_job, stand_in_job, wait_for, write_shard

ROWS = 96


class Run:
    """Its engines answer nothing until `finish`, so a test can look at them or take their nodes."""

    def __init__(self, folder, model, nodes, settings):
        for shard in range(8):
            write_shard(folder / f"in/{shard}.parquet", list(range(shard, ROWS, 8)))
        self.folder, self.tickets = folder, folder / "tickets"
        self.tickets.mkdir()
        settings = {"engine.args.tickets": str(self.tickets), "engine.args.capacity": 2} | settings
        self.driver = nodes.drive(save_job(folder, stand_in_job(folder, model)), settings)

    @property
    def loads(self):
        return len(list(self.folder.glob("seen/*")))

    def wait(self, condition):
        def while_it_runs():
            assert self.driver.poll() is None, self.driver.said
            return condition()

        return wait_for(while_it_runs)

    def finish(self):
        self.tickets.rmdir()
        self.driver.finish()
        rows = read_output(self.folder / "out")
        assert sorted(row["number"] for row in rows if not row["error"]) == list(range(ROWS))


def cpus_of_a_new_dataset():
    """The shares that it is given in its first seconds."""
    seen = set()

    class Note(ExecutionCallback):
        def on_execution_step(self, executor):
            seen.add(executor._resource_manager._get_total_resources().cpu)

    with dataflow.data_context() as context:
        context.custom_execution_callback_classes = [Note]
        dataset = dataflow.map_blocks(dataflow.from_values([2]), dataflow.on_values, time.sleep)
    list(dataflow.results(dataset))
    return seen
