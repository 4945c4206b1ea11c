import os
import subprocess
import sys

import pytest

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


@pytest.mark.vllm
def test_a_forked_process_has_vllm_already_and_still_collects_garbage():
    """The server passes over a module that it cannot import, which would only show as a slower start."""
    check = "import gc, sys; assert 'vllm.v1.engine.core' in sys.modules and gc.isenabled()"
    program = f"""
from pipeline.engines.vllm import forking, launch
forking.start_server(launch._PRELOADED)
process = forking.Context().Process(target=exec, args=({check!r},))
process.start()
process.join()
raise SystemExit(process.exitcode)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
