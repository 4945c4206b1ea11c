"""Offline vLLM as its own manual uses it, given text and pictures. Nothing of mmpipe's sets it up."""

import os
import pickle
import sys
from pathlib import Path


def main(exchange):
    folder, requests = pickle.loads(exchange.read_bytes())
    os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_ENABLE_V1_MULTIPROCESSING="0", TORCHDYNAMO_DISABLE="1")
    from PIL import Image
    from transformers import AutoProcessor
    from vllm import LLM, SamplingParams

    llm = LLM(
        folder,
        dtype="float32",
        max_model_len=2048,
        enforce_eager=True,
        kv_cache_memory_bytes=1 << 29,
        limit_mm_per_prompt={"image": 2},
        skip_mm_profiling=True,
    )
    processor = AutoProcessor.from_pretrained(folder)
    prompts = [
        {
            "prompt": processor.apply_chat_template(messages, add_generation_prompt=True),
            "multi_modal_data": {"image": list(map(Image.fromarray, pictures))},
            "mm_processor_kwargs": settings,
        }
        for messages, pictures, settings, _ in requests
    ]
    params = [SamplingParams(temperature=0, max_tokens=request[-1], logprobs=10) for request in requests]
    answers = []
    for result in llm.generate(prompts, params, use_tqdm=False):
        (output,) = result.outputs
        ratings = tuple({token: entry.logprob for token, entry in step.items()} for step in output.logprobs)
        ids = tuple(result.prompt_token_ids)
        answers.append((output.text, tuple(output.token_ids), output.finish_reason, len(ids), ratings, ids))
    assert not any(name.startswith("pipeline.models") for name in sys.modules)
    exchange.write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
