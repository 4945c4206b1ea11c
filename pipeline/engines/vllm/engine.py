"""The production engine: vLLM's AsyncLLM, with our plugin model or with the stock one."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from contextlib import aclosing
from functools import partial
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, Literal

from pipeline.engines.base import Engine
from pipeline.engines.choices import score_by_paths
from pipeline.engines.requests import CompletionBuilder, as_tensor, check_prompt, check_tokens, lay_out
from pipeline.engines.vllm import lora, settings, tuning
from pipeline.engines.vllm.launch import Launch, preload
from pipeline.errors import ConfigError, EngineDeadError, RowError
from pipeline.media.frame_pairs import FramePair, as_stock_video
from pipeline.media.sniff import KINDS
from pipeline.records import SLOT, Prompt, Sampling

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np
    import torch

    from pipeline.engines.base import EngineSpec
    from pipeline.engines.choices import Path, Tokens, Tree
    from pipeline.models.base import Family
    from pipeline.records import Completion, MediaInput, MediaKind, StateSelection

_CANDIDATES_A_CALL = 128  # vLLM's limit
# A request that is refused or cancelled on its way leaves its media marked as sent.
# The next one to show them ends in an error, which clears the mark.
_ATTEMPTS = 3
# In capacities. Requests pass the waiting primers, and so use a state before later ones push it out of the cache.
# In strict order the two kinds would also come in turns, with an idle GPU between them.
_PRIMERS_BEHIND = 4


class VllmEngine(Engine):
    def __init__(self, family: Family, spec: EngineSpec) -> None:
        super().__init__(family, tuning.sized(family, spec))
        self._launch = Launch(family, spec)
        self._numbers = itertools.count()
        # Requests in flight that show the same picture share one copy of its embedding.
        self._tensors: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
        self.llm: Any = None
        self.computed_tokens: int = 0
        self.wants_primers = tuning.wants_primers(family, spec)

    @classmethod
    def check(cls, family: Family, spec: EngineSpec) -> None:
        settings.check(family, spec)

    @classmethod
    def preload(cls, spec: EngineSpec) -> None:
        preload(spec)

    @classmethod
    def capacity(cls, spec: EngineSpec) -> int:
        # A queue half as long as the batch refills it between two steps.
        batches = spec.config.ranks[1] * spec.config.data_parallel
        return tuning.max_sequences(spec) * batches * 3 // 2

    async def start(self) -> None:
        self.llm = await asyncio.to_thread(self._launch.run)
        try:
            if self.spec.device == "cpu" and self.spec.config.ranks[1] > 1:
                # A later stage makes its input buffers during the warm-up, which the CPU build skips in eager mode.
                await self.llm.collective_rpc("execute_dummy_batch")
            for name in self.spec.adapters:
                await self._load_adapter(name)
        except BaseException:
            self.close()
            raise

    async def _load_adapter(self, name: str) -> None:
        """Left to its first request, an adapter that does not load would kill the engine."""
        adapter, location = self._launch.adapters[name], self.spec.adapters[name]
        try:
            await self.llm.add_lora(adapter)
        except Exception as error:
            raise ConfigError(f"vLLM cannot load the adapter {location} ({self._launch.cause(error)}).") from error
        # vLLM silently leaves out the weights whose names match no module.
        tokens = (1, 2, 3)[: self.spec.context_length - 1]
        scores = [await self.score(Prompt(tokens, adapter=used), range(32)) for used in (None, name)]
        if scores[0] == scores[1] and not lora.is_untrained(adapter.lora_path):
            raise ConfigError(
                f"The adapter {location} changes nothing, because its weights are not named after this "
                f"model's modules: train it on the whole {self.family.config.name}, or merge it."
            )

    def close(self) -> None:
        self.llm = None
        self._launch.close()

    async def generate(self, prompt: Prompt, sampling: Sampling) -> Completion:
        answer, output = await self._ask(await self._request(prompt), prompt.adapter, sampling)
        return answer.finish(output.prompt_token_ids, output.num_cached_tokens or 0)

    async def score(self, prompt: Prompt, candidates: Sequence[int]) -> list[float]:
        check_tokens(self.family, candidates)
        request = await self._request(prompt)
        distinct = list(dict.fromkeys(candidates))
        found: dict[int, float] = {}
        for start in range(0, len(distinct), _CANDIDATES_A_CALL):
            wanted = distinct[start : start + _CANDIDATES_A_CALL]
            answer, _ = await self._ask(request, prompt.adapter, Sampling(max_tokens=1, watched=tuple(wanted)))
            found |= answer.logprobs[0]
        return [found[token] for token in candidates]

    async def score_choices(self, prompt: Prompt, choices: Sequence[Tokens]) -> list[float]:
        check_tokens(self.family, [token for choice in choices for token in choice])
        return await score_by_paths(choices, partial(self._follow, prompt))

    async def _follow(self, prompt: Prompt, tree: Tree, path: Path) -> list[dict[int, float]]:
        """Generate along the path, with its own tokens alone allowed, which leaves the log-probabilities as they are.

        vLLM cannot be told their order. If the model prefers another, the steps up to there are returned.
        """
        start, watched = path[0], {*tree[path[0]]}
        if len(watched) > _CANDIDATES_A_CALL:
            return [dict(zip(tree[start], await self.score(prompt.then(start), tree[start]), strict=True))]
        route: list[int] = []
        for prefix in path[1:]:
            if len(more := watched.union(tree[prefix])) > _CANDIDATES_A_CALL:
                break
            route, watched = [*route, prefix[-1]], more
        sampling = Sampling(max_tokens=len(route) + 1, watched=tuple(watched))
        request = await self._request(prompt.then(start))
        answer, _ = await self._ask(request, prompt.adapter, sampling, allowed_token_ids=route or None)
        self.computed_tokens += len(answer.token_ids) - 1
        return answer.logprobs[: len(commonprefix([route, answer.token_ids])) + 1]

    async def prime(self, prefix: Prompt, again: bool = False) -> None:
        request = await self._request(prefix)
        # A repeat adds no state, so it goes first. Those of a system prompt would otherwise gather at the queue's end,
        # with every later request waiting for them.
        behind = (-1 if again else 1) * _PRIMERS_BEHIND * self.capacity(self.spec)
        await self._ask(request, prefix.adapter, Sampling(max_tokens=1), behind, extra_args={tuning.PRIMER: True})

    async def hidden_states(self, prompt: Prompt, tap: StateSelection) -> np.ndarray:
        from vllm import PoolingParams

        request, llm = await self._request(prompt), self._running()
        adapted = None if prompt.adapter is None else self._launch.adapters[prompt.adapter]
        params = PoolingParams(task="token_embed", use_activation=False)
        for _ in range(_ATTEMPTS):
            try:
                rendered = await self._render(llm, request)
                *_, output = [part async for part in llm.encode(rendered, params, str(next(self._numbers)), adapted)]
            except Exception as error:
                raise self._blame(llm, error) from error
            if output.outputs.data.numel():
                self._count(output)
                states = output.outputs.data[tap.positions(output.prompt_token_ids)]
                return states.float().expand(len(tap.layers), -1, -1).numpy()
        raise self._gave_up()

    async def _request(self, prompt: Prompt) -> dict[str, Any]:
        if self.spec.embedded:
            token_ids, items = self._embedded(prompt)
        else:
            token_ids, items = await asyncio.to_thread(self._decoded, prompt)
        request: dict[str, Any] = {"prompt_token_ids": token_ids}
        for media, item in zip(prompt.media, items, strict=True):
            kind = media.info.kind if self.spec.embedded else _stock_kind(media)
            request.setdefault("multi_modal_data", {}).setdefault(kind, []).append(item)
            request.setdefault("multi_modal_uuids", {}).setdefault(kind, []).append(media.key)
        return request

    def _embedded(self, prompt: Prompt) -> tuple[list[int], list[Any]]:
        dtype = self._running().model_config.dtype
        token_ids, placed = lay_out(self.family, self.spec, prompt)
        from pipeline.engines.vllm.handoff import Embedding

        items = []
        for item in placed:
            if (values := self._tensors.get(item.media.key)) is None:
                values = self._tensors[item.media.key] = as_tensor(item.media.data, dtype)
            items.append(Embedding(values, item.offset, item.is_embedded, item.grid))
        return token_ids, items

    def _decoded(self, prompt: Prompt) -> tuple[list[int], list[Any]]:
        check_prompt(self.family, self.spec, prompt)
        kinds = map(_stock_kind, prompt.media)
        token_ids: list[int] = []
        for token in prompt.token_ids:
            token_ids += self.family.placeholder(next(kinds)) if token == SLOT else (token,)
        return token_ids, [_stock_item(self.family, media) for media in prompt.media]

    async def _ask(
        self, request: dict[str, Any], adapter: str | None, sampling: Sampling, behind: int = 0, **more: Any
    ) -> tuple[CompletionBuilder, Any]:
        """The answer, and vLLM's last output. It lets `behind` later requests pass. `more` goes to SamplingParams."""
        llm = self._running()
        adapted = None if adapter is None else self._launch.adapters[adapter]
        try:
            params = self._params(sampling, **more)
            for _ in range(_ATTEMPTS):
                answer = CompletionBuilder(self.family, sampling)
                rendered, number = await self._render(llm, request), next(self._numbers)
                outputs = llm.generate(rendered, params, str(number), lora_request=adapted, priority=number + behind)
                async with aclosing(outputs):
                    async for output in outputs:
                        steps = output.outputs[0]
                        for token, top in itertools.zip_longest(steps.token_ids, steps.logprobs or ()):
                            answer.add(token, top and {key: entry.logprob for key, entry in top.items()})
                        if answer.stopped or steps.finish_reason in ("stop", "length"):
                            self._count(output)
                            return answer, output
        except Exception as error:
            raise self._blame(llm, error) from error
        raise self._gave_up()

    async def _render(self, llm: Any, request: dict[str, Any]) -> Any:
        if self.spec.embedded:  # there is so little to do that the renderer's threads would only add to it
            return llm.renderer.render_cmpl([dict(request)])[0]
        return (await llm.renderer.render_cmpl_async([dict(request)]))[0]

    def _count(self, output: Any) -> None:
        self.computed_tokens += len(output.prompt_token_ids) - (output.num_cached_tokens or 0)

    def _params(self, sampling: Sampling, **more: Any) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        stop_tokens = {*self.family.stop_token_ids, sampling.stop_token} - {None}
        return SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            seed=None if sampling.seed is None else sampling.seed % 2**63,
            logprobs=sampling.logprobs or (0 if sampling.watched == () else None),
            logprob_token_ids=list(sampling.watched) if sampling.watched else None,
            structured_outputs=StructuredOutputsParams(json=sampling.schema) if sampling.schema else None,
            # The family says where answers end and what they read, as on every engine.
            ignore_eos=True,
            stop_token_ids=list(stop_tokens),
            detokenize=False,
            skip_clone=True,
            output_kind=RequestOutputKind.DELTA if sampling.stop else RequestOutputKind.FINAL_ONLY,
            **more,
        )

    def _running(self) -> Any:
        if self.llm is None:
            raise EngineDeadError("The vLLM engine is not running.")
        return self.llm

    def _gave_up(self) -> RowError:
        self._running()
        return RowError("refused", "vLLM ended the request with an internal error.", transient=True)

    def _blame(self, llm: Any, error: Exception) -> Exception:
        from vllm.exceptions import VLLMClientError

        if self.llm is None or llm.errored:
            return EngineDeadError(f"The vLLM engine died ({self._launch.cause(error)}).")
        # Stock vLLM alone knows how long some models' media are.
        if getattr(error, "parameter", None) == "input_tokens" or "maximum model length" in str(error):
            return RowError("prompt_too_long", str(error))
        cause = error.__cause__ or error
        message = f"vLLM refused the request: {type(cause).__name__}: {cause}"
        return RowError("refused", message[:500], transient=not isinstance(error, VLLMClientError | ValueError))


def _stock_kind(media: MediaInput) -> MediaKind | Literal["video"]:
    return "video" if isinstance(media.info, FramePair) else media.info.kind


def _stock_item(family: Family, media: MediaInput) -> Any:
    if isinstance(media.info, FramePair):
        frames = [family.fit_for_stock(frame, media.info) for frame in (media.data[..., :3], media.data[..., 3:])]
        return as_stock_video(frames, [media.info.seconds] * 2)
    kind = KINDS[media.info.kind]
    return kind.for_vllm(family.fit_for_stock(media.data, media.info) if kind.IS_PICTURE else media.data)
