"""vLLM has no CPU path for Inkling's text layers, so its hand-off runs on a stand-in for them."""

from contextlib import closing

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from pipeline.checks.local_answers import make_prompts
from pipeline.errors import EngineDeadError
from pipeline.records import Prompt, Sampling
from tests.engines.probe import describe_model
from tests.engines.stand_in.family import write_stand_in
from tests.engines.support import PROBE, TOWER, Host, case, clip, photo, spec_for, split_answers, tiny_family
from tests.support.checkpoints.parts import llama_config

pytestmark = pytest.mark.vllm


@torch.no_grad()
def next_token_ratings(llama, family, token_ids, media):
    ids = torch.tensor(token_ids)
    embeddings = llama.get_input_embeddings()(ids)
    for kind in ("image", "audio"):
        if rows := [torch.tensor(item.data) for item in media if item.info.kind == kind]:
            embeddings[ids == family.checkpoint.config[f"{kind}_token_id"]] = torch.cat(rows)
    return llama(inputs_embeds=embeddings[None]).logits[0, -1].log_softmax(-1)


def test_images_and_clips_reach_their_places(host, tmp_path):
    family, weights = write_stand_in(tmp_path)
    llama = LlamaForCausalLM(LlamaConfig(**llama_config()))
    llama.load_state_dict(weights)
    cat, cup, low, high = photo("chelsea", (60, 40)), photo("coffee", (60, 40)), clip(200), clip(3000)
    cases = [case(low, cat, high, cup, "Which?"), case(cup, "And?"), case(high, "And?"), case("Nothing.")]
    spec = spec_for("vllm", PROBE)
    host.start(family, spec)
    answers, prompts = split_answers(host, family, cases), make_prompts(family, spec, cases)

    def gap(answer, media):
        expected = next_token_ratings(llama, family, answer.prompt_ids, media)
        return max(abs(rating - expected[token]) for token, rating in answer.logprobs[0].items())

    assert max(gap(answer, prompt.media) for answer, prompt in zip(answers, prompts, strict=True)) < 1e-3
    for order in ((2, 1, 0, 3), (0, 3, 2, 1)):
        assert gap(answers[0], [prompts[0].media[place] for place in order]) > 0.02


@pytest.mark.long
def test_the_real_plugin_model_loads_its_checkpoint_and_lacks_only_kernels(tmp_path):
    family = tiny_family("inkling", tmp_path, "bfloat16")
    family.has_vllm_cpu_kernels = True  # or it is refused before it starts
    with closing(Host()) as host:  # vLLM has cached the stand-in in the other
        host.start(family, spec_for("vllm", PROBE))
        (model,) = host.run(describe_model)
        assert model["module"] == "pipeline.models.inkling.vllm"
        assert "model.layers.1.attn.qkvr.weight" in model["parameters"]
        assert not [name for name in model["parameters"] if TOWER.search(name) or "mtp" in name]
        with pytest.raises(EngineDeadError, match="'function' object is not subscriptable"):  # a Triton launch
            host.run(lambda engine: engine.generate(Prompt((1, 2, 3)), Sampling(1)))
