"""The GPU benchmark's arithmetic, on answers whose true rate is known."""

import numpy as np
import pytest
import torch

from benchmarks.gpu import results, shared
from benchmarks.gpu.rates import steady, steady_with_tower
from benchmarks.gpu.workloads import WORKLOADS


def in_steps(count, size, rate):
    return np.arange(count) // size * size / rate


def test_a_step_that_delivers_many_answers_does_not_move_the_rate():
    line = steady(in_steps(10_000, 57, 500), WORKLOADS["five"], 2500)
    assert line["rate"] == pytest.approx(100, rel=0.01)
    assert not line["too_short"]


def test_a_backlog_from_start_up_does_not_flatter():
    gaps = np.concatenate([np.full(5000, 1 / 800), np.full(5000, 1 / 500), np.full(2000, 1 / 800)])
    assert steady(gaps.cumsum(), WORKLOADS["choice"], 2000)["rate"] == pytest.approx(500, rel=0.01)


@pytest.mark.parametrize(("count", "tail"), [(2048, 1024), (3000, 500), (6500, 2000)])
def test_captions_that_end_a_batch_at_a_time_are_timed_over_whole_batches(count, tail):
    batch, place = np.divmod(np.arange(count), 1024)
    times = batch * 10.24 + place // 57 * 0.3
    assert steady(times, WORKLOADS["caption"], tail)["rate"] == pytest.approx(100, rel=0.01)


def test_one_answer_that_runs_a_step_ahead_spoils_two_batches_but_not_four():
    def measured(batches):
        batch, place = np.divmod(np.arange(batches * 700), 700)
        times = batch * 10 + place // 57 * 0.5
        times[(batches - 1) * 700] -= 0.5
        return steady(times, WORKLOADS["caption"], 700)

    two, four = measured(2), measured(4)
    assert two["too_short"] and two["rate"] > 73
    assert not four["too_short"] and four["rate"] == pytest.approx(70, rel=0.02)


@pytest.mark.parametrize(
    "encoded",
    [[3000, 3000, 3000, 3000], [1000, 1000, 3000, 3000], [0, 1000, 2000, 3000]],
    ids=["all before the first answer", "in a burst", "just in time"],
)
def test_the_towers_time_counts_whenever_it_was_spent(encoded):
    answered = np.arange(3000)
    done = np.interp(answered, [0, 1000, 2000, 3000], encoded)
    times = answered / 150 + done / 600
    line = steady_with_tower(times, done - answered, WORKLOADS["choice"], 0, 600)
    assert line["rate"] == pytest.approx(120, rel=0.01)


def test_a_run_that_is_all_margins_says_so():
    assert steady(in_steps(1000, 10, 100), WORKLOADS["choice"], 2000)["too_short"]


def test_lines_of_several_calls_are_compared_by_gpu_time_and_only_with_their_like(tmp_path):
    file = tmp_path / "results.jsonl"
    alike = {"model": "9B", "card": "H100", "engine_args": {}, "preprocessing": {}, "workload": "choice", "gpus": 1}
    for line in (
        {"side": "serve", "rate": 500},  # replaced by the next
        {"side": "serve", "rate": 80},
        {"side": "serve", "rate": 60, "arguments": {"max_num_seqs": 8}},
        {"side": "offline", "rate": 70, "start_seconds": 40},
        {"side": "ray", "rate": 900, "model": "0.8B"},
        {"side": "ray", "error": "It took over 60 s."},
        {"side": "language", "rate": 150},
        {"side": "tower", "rate": 600, "workload": None},
        {"side": "mmpipe", "rate": 216, "gpus": 2, "set": [], "first_answer_seconds": 44},
    ):
        results.record(alike | line, file)
    (found,) = results.comparisons(file)
    assert (found["best_peer"], found["ratio_to_best_peer"], found["share_of_limit"]) == ("serve", 1.35, 0.9)
    assert found["first_answer_ratio"] == 1.1
    assert found["gpu_hours_a_million"]["mmpipe"] == pytest.approx(2e6 / 216 / 3600, abs=0.001)


def test_a_setting_is_given_its_error_against_the_default_ones(tmp_path):
    line = {"side": "mmpipe", "model": "9B", "card": "H100", "workload": "choice", "gpus": 1, "rate": 100}
    for settings, found in (([], [0.1, 0.4, 0.9, 0.6, 0.2]), (["engine.fp8=true"], [0.1, 0.6, 0.8, 0.6])):
        results.record(line | {"set": settings, "first_probabilities": found}, tmp_path / "results")
    plain, fp8 = results.comparisons(tmp_path / "results")
    assert "moved" not in plain
    assert fp8["moved"] == {"mean": 0.075, "largest": 0.2, "same_choice": 0.75, "mean_to_a_neighbour": 0.425}


def test_tensors_cross_shared_memory_unchanged():
    tensors = [torch.tensor([True] * 3), torch.tensor(7), torch.randn(3, 5).bfloat16().T, torch.arange(4)]
    back = shared.unpack(shared.pack({"tensors": tensors}))["tensors"]
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)
