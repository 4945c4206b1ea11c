"""What mmpipe relies on inside Ray."""

from ray.data._internal.execution import streaming_executor_state as executor

from pipeline.runners.dataflow import scheduling_every


def test_the_scheduler_still_reads_the_pace_that_we_set():
    def constants():
        return [vars(executor).get(name) for name in executor.process_completed_tasks.__code__.co_names]

    with scheduling_every(0.0123):
        assert 0.0123 in constants()
    assert 0.0123 not in constants()
