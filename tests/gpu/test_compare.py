"""`mmpipe compare` for each family: our tower and plugin model beside stock vLLM."""

import importlib.util
import json
import os

import pytest
import torch

from tests.engines.videos import frames
from tests.gpu.support import MARKS, ON_CPU, printed, small_job, start

pytestmark = MARKS

ROWS = 8
ASK = {"tasks": {"caption": {"prompt": "Describe the photo.", "max_tokens": 8}}}
EVERY_EXPERT = {"moe": True, "text": {"num_experts_per_tok": 4}}


def compare(folder, family, module="pipeline", sections=None, **options):
    """The exit status, and the verdict of each row."""
    job = small_job(folder, family, ROWS, **options) | ASK | (sections or {})
    job["model"]["trust_remote_code"] = family == "kimi_vl"  # for its stock processor
    status = start(folder, "compare", job, "--rows", "0", module=module).wait()
    said = (folder / "stderr.log").read_text()
    if "No module named 'cutlass'" in said and not importlib.util.find_spec("cutlass"):
        pytest.skip(f"This install of vLLM lacks its CuTe kernels. {said}")
    record = printed(folder)
    print(*(f"{row['gap']:.2f}: {row['reason']}" for row in record["requests"]), sep="\n")
    assert (record["engine"], record["dtype"], len(record["requests"])) == ("vllm", "bfloat16", ROWS)
    return status, record["requests"]


@pytest.mark.parametrize("family", ["inkling", "kimi_vl", "llama4", "qwen3_5"])
def test_with_a_router_the_sound_rows_agree_and_a_faulty_one_does_not(folder, family):
    options = {"qwen3_5": {"moe": True}, "inkling": {"real_ids": True}}.get(family, {})
    status, (*sound, faulty) = compare(folder, family, "tests.gpu.with_a_fault", **options)
    assert all(row["agrees"] for row in sound), sound
    assert (status, faulty["agrees"]) == (1, False) and faulty["token"] is not None, faulty


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(pytest.param(name, {}, id=name) for name in ("smolvlm", "qwen3_5", "qwen3_vl", "qwen2_5_vl")),
        *(pytest.param(name, EVERY_EXPERT, id=f"{name} with every expert active") for name in ("qwen3_5", "qwen3_vl")),
    ],
)
def test_with_no_expert_to_switch_every_row_is_within_the_limit(folder, family, options):
    status, rows = compare(folder, family, **options)
    assert status == 0 and not any(row["rounding"] for row in rows), rows


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_a_model_agrees_with_cuda_graphs_too(folder, family, monkeypatch):
    """DeepStack's taps reach the model through buffers that its graphs must hold."""
    if torch.__version__ < "2.12":  # with which vLLM 0.35 can capture a model, but not compile it
        monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    args = json.loads(os.getenv("MMPIPE_TEST_ENGINE_ARGS") or "{}") | {"enforce_eager": ON_CPU}
    monkeypatch.setenv("MMPIPE_TEST_ENGINE_ARGS", json.dumps(args))
    status, (*sound, faulty) = compare(folder, family, "tests.gpu.with_a_fault")
    assert all(row["agrees"] for row in sound), sound
    assert (status, faulty["agrees"]) == (1, False), faulty


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_clips_agree_as_true_video(folder, family):
    from tests.support.parted import write_clip  # the other tests run without PyAV

    for row in range(ROWS):
        write_clip(folder / f"clips/{row}.mp4", frames(10 + row)[row:])
    sections = {"input": {"uri": str(folder / "clips")}, "media": {"video": {"frames": 5}}}
    status, rows = compare(folder, family, sections=sections)
    assert status == 0 and not any(row["rounding"] for row in rows), rows
