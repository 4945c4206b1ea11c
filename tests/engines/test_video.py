"""Qwen's true video input, against transformers' own video processor and model."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.checks.local_answers import Case, answer_cases
from pipeline.checks.preview import preview_rows
from pipeline.config.jobfile import load_job
from pipeline.config.model import ModelConfig
from pipeline.media.frame_pairs import paired_infos
from pipeline.models import open_family
from tests.engines.support import assert_agree, assert_swaps_show, spec_for, tiny_family, usual_cases
from tests.engines.videos import frames, video_case, video_cases
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import stand_in_job
from tests.support.local import run_locally
from tests.support.parted import write_clip
from tests.support.stand_in import BACKEND, requests_seen

PUBLISHED = os.environ.get("MMPIPE_PUBLISHED")
STOCK = spec_for("transformers", embedded=False)
SMALL = {"min_pixels": 8192, "max_pixels": 12_288}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [("qwen3_vl", SMALL), pytest.param("qwen3_vl", {}, marks=pytest.mark.long), ("qwen3_5", SMALL)],
)
def test_clips_match_transformers_from_pixels_to_tokens(tmp_path, name, settings):
    family, cases = tiny_family(name, tmp_path, settings=settings), video_cases()
    ours, stock = answer_cases(family, spec_for("transformers"), cases), answer_cases(family, STOCK, cases)
    assert "<0.2 seconds><1.2 seconds>What moves?" in family.decode(ours[0].prompt_ids)
    assert ours[0].prompt_ids.count(family.marker("<|vision_start|>")) == 2  # none around the whole clip
    assert_agree(ours, stock, 1e-3)
    assert_swaps_show(ours, stock, 0.02)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(not PUBLISHED, reason="MMPIPE_PUBLISHED is not set")
@pytest.mark.parametrize(
    ("name", "options", "model"),
    [
        ("qwen3_5", {}, "Qwen3.5-0.8B"),
        ("qwen3_vl", {}, "Qwen3-VL-8B-Instruct"),
        ("qwen3_vl", {"moe": True}, "Qwen3-VL-30B-A3B-Instruct"),
        ("qwen2_5_vl", {}, "Qwen2.5-VL-7B-Instruct"),
    ],
)
def test_pictures_and_clips_match_under_the_published_template(tmp_path, name, options, model):
    write_checkpoint(name, tmp_path, **options)
    (tmp_path / "chat_template.json").unlink(missing_ok=True)
    (tmp_path / "chat_template.jinja").write_bytes(Path(PUBLISHED, model, "chat_template.jinja").read_bytes())
    family = open_family(ModelConfig(str(tmp_path), dtype="float32", **SMALL))
    for cases in (usual_cases(), video_cases()):
        ours, stock = answer_cases(family, spec_for("transformers"), cases), answer_cases(family, STOCK, cases)
        assert_agree(ours, stock, 1e-3)
        assert_swaps_show(ours, stock, 0.02)


@pytest.mark.slow
def test_only_a_clips_frames_are_paired_and_only_where_the_family_takes_video(tmp_path):
    family, (a, b) = tiny_family("qwen3_vl", tmp_path / "3"), frames(2)
    clips = [{0.0: a, 1.0: b}, {0.0: b, 1.0: a}, {0.0: a, 1.0: a}, {5.0: a, 6.0: b}, {0.0: a}, {1.0: b}]
    infos = video_case(*clips).infos
    assert len({info.key for info in paired_infos(family, infos)}) == len(clips)
    pages = [replace(info, digest=f"file#{at};{at};") for at, info in enumerate(infos)]
    assert paired_infos(family, pages) == pages
    assert paired_infos(tiny_family("qwen2_5_vl", tmp_path / "2.5"), infos) == infos


@pytest.mark.slow
def test_a_job_answers_a_clip_as_transformers_does_and_its_copy_for_nothing(tmp_path):
    family = tiny_family("qwen3_vl", tmp_path / "model", settings={"min_pixels": 4096})
    for name, order in (("a", 1), ("b", -1), ("copy", 1)):
        write_clip(tmp_path / f"in/{name}.mp4", frames(20)[::order])
    tasks = {name: {"prompt": f"{name} moves?", "max_tokens": 8} for name in ("what", "who")}
    job = stand_in_job(tmp_path, "", tasks=tasks | {"look": {"embedding": True}}, media={"video": {"frames": 5}})
    job |= {"model": vars(family.config), "engine": {"backend": "transformers"}}
    summary, rows = run_locally(job)
    assert (summary.media_encoded, summary.requests_generated, summary.rows_failed) == (2 * 3, 2 * 3, 0)

    cases = [Case(row.messages["what"], row.infos, row.media, 8) for row in preview_rows(load_job(job), 0)]
    stock = [(answer.text, answer.prompt_tokens) for answer in answer_cases(family, STOCK, cases)]
    assert [(row["what"], row["what_info"]["prompt_tokens"]) for row in rows] == stock
    assert stock[0] == stock[2] != stock[1]

    job |= {"engine": {"backend": BACKEND, "args": {"log": str(tmp_path / "seen")}}, "tasks": tasks}
    summary, _ = run_locally(job, {"output.uri": str(tmp_path / "stock"), "encoder.mode": "engine"})
    assert summary.encoder_mode == "engine"
    assert [len(json.loads(line)[1]) for line in requests_seen(tmp_path / "seen")] == [3] * 4
