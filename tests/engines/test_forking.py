import os

from pipeline.engines.vllm.forking import Context


class ReadsWhenUnpickled:
    def __reduce__(self):
        return os.getenv, ("MMPIPE_TEST_VALUE",)


def test_a_forked_process_has_the_environment_of_its_start_before_its_arguments_load(monkeypatch):
    context = Context()
    for value in ("first", "second"):  # the first starts the server
        monkeypatch.setenv("MMPIPE_TEST_VALUE", value)
        ours, theirs = context.Pipe()
        process = context.Process(target=theirs.send, args=(ReadsWhenUnpickled(),))
        process.start()
        process.join()
        assert ours.poll() and ours.recv() == value
