"""The reference for comparisons: transformers' own processor, encoder and `generate`, one request at a time."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import transformers
from PIL import Image

from pipeline.engines.requests import CompletionBuilder
from pipeline.media.frame_pairs import as_stock_video, clips

if TYPE_CHECKING:
    from pipeline.checks.local_answers import Case
    from pipeline.engines.base import EngineSpec
    from pipeline.models.base import Family
    from pipeline.records import Completion, Message

# Each pair of a clip's frames has its own markers. These releases keep the template's too, which 5.25 put right.
_LEAVES_MARKERS_AROUND_CLIPS = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 25)


class StockModel:
    def __init__(self, family: Family, spec: EngineSpec) -> None:
        architecture = family.checkpoint.config["architectures"][0]
        folder, dtype = family.checkpoint.folder(), family.resolve_dtype(spec.device)
        self.family = family
        model = getattr(transformers, architecture).from_pretrained(folder, dtype=dtype, use_kernels=False)
        self.model = model.to("cuda" if spec.device == "gpu" else "cpu")
        self.model.generation_config = transformers.GenerationConfig()  # not the checkpoint's penalties
        self._adapters = {name: f"adapter{number}" for number, name in enumerate(spec.adapters)}
        self._peft: Any = None
        for name, location in spec.adapters.items():
            from peft import PeftModel

            path = str(family.open_adapter(location).path())
            if self._peft is None:
                self._peft = PeftModel.from_pretrained(self.model, path, self._adapters[name])
            else:
                self._peft.load_adapter(path, self._adapters[name])

    @cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.family.checkpoint.folder())

    def inputs(self, case: Case) -> Any:
        text = self.processor.apply_chat_template(
            _with_videos(self.family, case),
            add_generation_prompt=True,
            tokenize=False,
            **self.family.config.chat_template_kwargs,
        )
        media: dict[str, Any] = {}
        options = self.family.processor_kwargs if case.media else {}
        for places, times in clips(self.family, case.infos):
            info, data = case.infos[places[0]], case.media[places[0]]
            if times:
                odd = len(times) % 2  # made even here, so that the limit on all its pixels is that of whole pairs
                frames = [self.family.fit_for_stock(case.media[at], info) for at in [*places, *[places[-1]] * odd]]
                video, metadata = as_stock_video(frames, times + times[-1:] * odd)
                media.setdefault("videos", []).append(video)
                media.setdefault("video_metadata", []).append(metadata)
            elif info.kind == "image":
                media.setdefault("images", []).append(Image.fromarray(self.family.fit_for_stock(data, info)))
            else:
                media.setdefault("audio", []).append(data)
        opened = text.startswith(self.processor.tokenizer.bos_token or "\0")
        if videos := media.get("videos"):
            own = self.family.video_kwargs(max(map(len, videos))) | {"video_metadata": media.pop("video_metadata")}
            options = {"images_kwargs": options, "videos_kwargs": own}
            if _LEAVES_MARKERS_AROUND_CLIPS:
                token = self.processor.video_token
                text = text.replace(self.processor.vision_start_token + token + self.processor.vision_end_token, token)
        return self.processor(text=[text], add_special_tokens=not opened, return_tensors="pt", **media, **options)

    def answer(self, case: Case) -> Completion:
        inputs = self.inputs(case)
        if case.adapter is not None:
            self._peft.set_adapter(self._adapters[case.adapter])
        bare = self._peft.disable_adapter() if self._peft and case.adapter is None else nullcontext()
        with bare, torch.no_grad():
            output = self.model.generate(
                **inputs.to(self.model.device, dtype=self.model.dtype),
                max_new_tokens=case.max_tokens,
                do_sample=False,
                eos_token_id=list(self.family.stop_token_ids),
                pad_token_id=self.family.stop_token_ids[0],
                output_logits=True,
                return_dict_in_generate=True,
            )
        prompt_ids = inputs["input_ids"][0].tolist()
        answer = CompletionBuilder(self.family, case.sampling)
        for token, logits in zip(output.sequences[0, len(prompt_ids) :].tolist(), output.logits, strict=True):
            likeliest = logits[0].float().log_softmax(-1).topk(case.sampling.logprobs)
            answer.add(token, dict(zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)))
        return answer.finish(prompt_ids)


def _with_videos(family: Family, case: Case) -> list[Message]:
    """The conversation with one part for each clip, in place of one for each of its frames."""
    kinds: list[str | None] = []
    for places, times in clips(family, case.infos):
        kinds += ["video" if times else case.infos[places[0]].kind] + [None] * (len(places) - 1)
    if "video" not in kinds:
        return case.messages

    def shown(part: dict[str, Any]) -> dict[str, Any]:
        return part if part["type"] == "text" else {"type": kinds.pop(0)}

    return [
        turn | {"content": [part for part in map(shown, turn["content"]) if part["type"]]} for turn in case.messages
    ]
