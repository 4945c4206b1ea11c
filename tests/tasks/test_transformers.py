"""Choices, schemas and features on the transformers engine, beside direct computations with the stock model."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from pipeline.report import write_report
from tests.support.checkpoints import write_checkpoint
from tests.support.jobs import picture, pixels, stand_in_job, write_shard
from tests.support.local import run_locally

NUMBERS = [1, 2, 3]
TITLES = ["a", "a much longer title", "mid title"]  # so that a batch is padded


class Stock:
    def __init__(self, folder):
        self.folder = folder
        self.processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, use_kernels=False)

    def inputs(self, number, question, answer=""):
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        text = self.processor.apply_chat_template([turn], add_generation_prompt=True) + answer
        return self.processor(text=text, images=[Image.fromarray(pixels(number))], return_tensors="pt")

    @torch.inference_mode()
    def __call__(self, *arguments):
        inputs = self.inputs(*arguments)
        return inputs["input_ids"][0], self.model(**inputs, output_hidden_states=True)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return Stock(write_checkpoint("smolvlm", tmp_path_factory.mktemp("smolvlm"), dtype="float32"))


@pytest.fixture
def run(tmp_path, stock):
    def run(tasks, titles=TITLES):
        write_shard(tmp_path / "in/a.parquet", NUMBERS, title=titles)
        job = stand_in_job(tmp_path, stock.folder, tasks=tasks, engine={})
        return run_locally(job, {"model.max_tiles": 1})

    return run


def test_choices_of_several_tokens_match_a_direct_computation(run, stock):
    choices = ["a cat", "a dog", "an owl"]
    summary, rows = run({"kind": {"prompt": "{{ title }}?", "choices": choices}})
    assert summary.prompt_tokens < summary.prompt_tokens_computed < 1.2 * summary.prompt_tokens
    for row in rows:
        start = stock.inputs(row["number"], f"{row['title']}?")["input_ids"].shape[1]
        totals = []
        for choice in choices:
            ids, output = stock(row["number"], f"{row['title']}?", f" {choice}")
            assert len(ids) - start > 1
            totals.append(output.logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum())
        expected = torch.stack(totals).double().log_softmax(0).tolist()
        shares = dict(row["kind_info"]["probabilities"])
        assert np.log([shares[choice] for choice in choices]) == pytest.approx(expected, abs=5e-3)
        assert row["kind"] == choices[np.argmax(expected)]
    assert rows[0]["kind_info"]["probabilities"] != rows[1]["kind_info"]["probabilities"]


def test_a_texts_confidence_matches_the_stock_model(run, stock):
    _, rows = run({"a": {"prompt": "{{ title }}?", "max_tokens": 5, "confidence": True}})
    for row in rows:
        inputs = stock.inputs(row["number"], f"{row['title']}?")
        output = stock.model.generate(**inputs, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        chances = torch.cat(output.logits).softmax(-1).amax(-1)
        found = [row["a_info"][name] for name in ("mean_probability", "lowest_probability")]
        assert found == pytest.approx([chances.mean().item(), chances.min().item()], rel=5e-3)


def test_a_values_confidence_is_its_share_among_those_that_the_schema_allows(run, stock):
    schema = {"prefixItems": [{"type": "integer", "minimum": 1, "maximum": 3}], "minItems": 1}
    _, rows = run({"a": {"prompt": "{{ title }}?", "schema": schema, "confidence": True}})
    digits = stock.processor.tokenizer.convert_tokens_to_ids(["1", "2", "3"])
    for row in rows:
        _, output = stock(row["number"], f"{row['title']}?", "[")
        share, at = output.logits[0, -1, digits].softmax(-1).max(-1)
        assert row["a"] == [at + 1]
        assert (
            row["a_info"]["confidence"]
            == [row["a_info"]["lowest_probability"]]
            == [pytest.approx(share.item(), rel=5e-3)]
        )


def test_features_match_the_stock_model(run, stock, tmp_path):
    prompt = "{{ title }}?"
    tasks = {
        "image": {"embedding": True},
        "last": {"prompt": prompt, "hidden_states": {"layers": [1, -1]}},
        "all": {"prompt": prompt, "hidden_states": {"layers": [0, 1], "at": "all"}},
        "marked": {"prompt": prompt, "hidden_states": {"at": "marker", "marker": "<fake_token_around_image>"}},
    }
    summary, rows = run(tasks)
    assert summary.media_encoded == 3
    marker = stock.processor.tokenizer.convert_tokens_to_ids("<fake_token_around_image>")
    for row in rows:
        ids, output = stock(row["number"], f"{row['title']}?")
        states = torch.cat(output.hidden_states)
        for name, expected in (
            ("image", output.image_hidden_states[0].mean(0)),
            ("last", states[[1, -1], -1]),
            ("all", states[:2]),
            ("marked", states[-1:, ids == marker]),
        ):
            torch.testing.assert_close(torch.tensor(row[name]), expected, atol=2e-3, rtol=2e-3)
    assert "(vectors)" in open(write_report(str(tmp_path / "out"))).read()  # noqa: SIM115


def test_only_the_jobs_own_marker_is_a_token(run):
    marker = "<global-img>"
    tap = {"at": "marker", "marker": marker}
    tasks = {
        "own": {"prompt": f"{marker} {{{{ title }}}} {marker}", "hidden_states": tap},
        "layout": {"prompt": "{{ title }}", "hidden_states": tap},
    }
    _, rows = run(tasks, ["plain", marker, marker * 2])
    assert [(len(row["own"][0]), len(row["layout"][0])) for row in rows] == [(3, 1)] * 3


def test_embeddings_alone_load_no_language_model(tmp_path, cheap_model):
    (tmp_path / "in").mkdir()
    images = [[picture(1)], [picture(2)], [picture(1), picture(2)], []]
    pq.write_table(pa.table({"images": images}), tmp_path / "in/a.parquet")
    job = stand_in_job(tmp_path, cheap_model, tasks={"image": {"embedding": True}})
    summary, (one, two, both, neither) = run_locally(job)
    assert summary.engine == "none" and not (tmp_path / "seen").exists()
    assert both["image"] == pytest.approx(np.mean([one["image"], two["image"]], axis=0), abs=1e-4)
    assert (neither["image"], neither["error"]["code"]) == (None, "no_media")


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "llama4", "kimi_vl", "inkling"])
@pytest.mark.slow
def test_even_random_weights_keep_to_a_schema(tmp_path, family):
    write_shard(tmp_path / "in/a.parquet", NUMBERS)
    fields = {"kind": {"enum": ["cat", "dog"]}, "legs": {"type": "integer", "minimum": 0, "maximum": 9}}
    task = {"prompt": "What?", "schema": {"properties": fields, "required": list(fields)}}
    tasks = {"greedy": task, "sampled": task | {"temperature": 2, "n": 4}}
    job = stand_in_job(tmp_path, write_checkpoint(family, tmp_path / "model"), tasks=tasks, engine={})
    summary, rows = run_locally(job, {"model.trust_remote_code": True})
    values = [value for row in rows for value in (row["greedy"], *row["sampled"])]
    assert summary.rows_failed == 0, rows
    assert all(value["kind"] in ("cat", "dog") and 0 <= value["legs"] <= 9 for value in values)
    assert len({value["legs"] for value in values}) > 1
