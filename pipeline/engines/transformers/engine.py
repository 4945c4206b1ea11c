"""The embedded engine: a transformers language model, run in batches on a thread of its own."""

from __future__ import annotations

import asyncio
import gc
import importlib
import importlib.util
import threading
from typing import TYPE_CHECKING, Any

from pipeline.engines.base import Engine
from pipeline.engines.choices import likelihood, tree_of
from pipeline.engines.requests import check_tokens, lay_out
from pipeline.engines.startup import cpu_threads, family_module, one_line, refuse_unknown_arguments
from pipeline.engines.transformers.lora import Adapters
from pipeline.engines.transformers.queue import QueuedCall, RequestQueue
from pipeline.errors import ConfigError, EngineDeadError, MmpipeError, RowError
from pipeline.records import Sampling

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np

    from pipeline.engines.base import EngineSpec
    from pipeline.engines.choices import Tokens, Tree
    from pipeline.engines.transformers.language import LanguageModel
    from pipeline.models.base import Family
    from pipeline.records import Completion, Prompt, StateSelection

_MODEL_ARGUMENTS = ("attn_implementation", "experts_implementation")
_ARGUMENTS = (
    *_MODEL_ARGUMENTS,
    "gpu_memory_utilization",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
)


class TransformersEngine(Engine):
    def __init__(self, family: Family, spec: EngineSpec) -> None:
        super().__init__(family, spec)
        tokens = spec.config.arguments.get("max_num_batched_tokens", 65_536 if spec.device == "gpu" else 8192)
        self._queue = RequestQueue(_batch_size(spec), tokens)
        self._thread: threading.Thread | None = None
        self.language: LanguageModel | None = None
        self.computed_tokens: int = 0

    @classmethod
    def check(cls, family: Family, spec: EngineSpec) -> None:
        if spec.config.gpus > 1:
            raise ConfigError(
                "The transformers engine runs on one device: set engine.backend to vllm, "
                "or raise engine.replicas instead of a parallel size."
            )
        if spec.config.fp8:
            raise ConfigError("engine.fp8 needs vLLM on a GPU: remove it, or set engine.backend to vllm.")
        refuse_unknown_arguments(spec, _ARGUMENTS)
        if family_module(family, "language") is None:
            raise ConfigError(f"{family.config.name} runs only on vLLM: set engine.backend to vllm.")
        if not spec.embedded:
            raise ConfigError("encoder.mode: engine needs vLLM: set engine.backend to vllm, or the mode to pool.")
        if spec.adapters and importlib.util.find_spec("peft") is None:
            raise ConfigError('Adapters need PEFT here: run `pip install ".[lora]"` in mmpipe\'s checkout.')

    @classmethod
    def capacity(cls, spec: EngineSpec) -> int:
        return 2 * _batch_size(spec)  # the next batch gathers while one runs

    async def start(self) -> None:
        try:
            self.language, adapters = await asyncio.to_thread(self._load)
        except MmpipeError:
            raise
        except Exception as error:
            raise EngineDeadError(f"The transformers engine failed to start ({one_line(error)}).") from error
        self._thread = threading.Thread(
            target=self._serve, args=(self.language, adapters), name="mmpipe-engine", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._queue.close(EngineDeadError("The transformers engine is closed."))
        if self._thread is not None:
            import torch

            self._thread.join()
            self._thread = self.language = None
            if self.spec.device == "gpu":
                gc.collect()
                torch.cuda.empty_cache()

    async def generate(self, prompt: Prompt, sampling: Sampling) -> Completion:
        return await self._ask(prompt, sampling)

    async def score(self, prompt: Prompt, candidates: Sequence[int]) -> list[float]:
        return await self.score_choices(prompt, [(token,) for token in candidates])

    async def score_choices(self, prompt: Prompt, choices: Sequence[Tokens]) -> list[float]:
        check_tokens(self.family, [token for choice in choices for token in choice])
        scores = await self._ask(prompt, Sampling(max_tokens=max(map(len, choices))), tree_of(choices))
        return [likelihood(scores, choice) for choice in choices]

    async def hidden_states(self, prompt: Prompt, tap: StateSelection) -> np.ndarray:
        return await self._ask(prompt, Sampling(max_tokens=1), states=tap)

    async def _ask(
        self, prompt: Prompt, sampling: Sampling, tree: Tree | None = None, states: StateSelection | None = None
    ) -> Any:
        if self._thread is None:
            raise EngineDeadError("The transformers engine is not running.")
        token_ids, placed = lay_out(self.family, self.spec, prompt)
        max_tokens = min(sampling.max_tokens, self.spec.context_length - len(token_ids))
        request = QueuedCall(self.family, token_ids, placed, prompt.adapter, sampling, max_tokens, tree or {}, states)
        self._queue.put(request)
        self.computed_tokens += len(token_ids) + sum(map(bool, request.tree))
        return await asyncio.wrap_future(request.future)

    def _load(self) -> tuple[LanguageModel, Adapters]:
        import torch

        device = torch.device("cpu")
        if self.spec.device == "gpu":  # ROCm answers to this name too
            device = torch.device("cuda", 0)
            torch.cuda.set_per_process_memory_fraction(float(self.spec.gpu_memory), device)
            # cuDNN's attention plans afresh for each new length, which is every step of decoding.
            torch.backends.cuda.enable_cudnn_sdp(False)
        else:
            torch.set_num_threads(cpu_threads(self.spec))
        module = importlib.import_module(str(family_module(self.family, "language")))
        options = {name: value for name, value in self.spec.config.arguments.items() if name in _MODEL_ARGUMENTS}
        dtype = getattr(torch, self.family.resolve_dtype(self.spec.device))
        language = module.Language(self.family, device, dtype, **options)
        return language, Adapters(language, self.spec.adapters)

    def _serve(self, language: LanguageModel, adapters: Adapters) -> None:
        try:
            while batch := self._queue.take(language.padding_limit):
                try:
                    adapters.activate(batch[0].adapter)
                except RowError as error:
                    for request in batch:
                        request.settle(error)
                else:
                    _run_within_memory(language, batch)
        except Exception as error:
            failure = EngineDeadError(f"The transformers engine died ({one_line(error)}).")
            failure.__cause__ = error
            self._queue.close(failure)


def _run_within_memory(language: LanguageModel, batch: list[QueuedCall]) -> None:
    """A batch that does not fit runs again as two halves."""
    import torch

    from pipeline.engines.transformers.batch import run_batch

    try:
        run_batch(language, batch)
        return
    except torch.OutOfMemoryError:
        pass  # leaving the handler frees the batch's tensors
    if len(batch) == 1:
        batch[0].settle(RowError("out_of_memory", "The request does not fit the GPU's memory.", transient=True))
        return
    unfinished = [request for request in batch if not request.future.done()]
    for request in unfinished:
        request.rewind()
    middle = len(unfinished) // 2
    for half in filter(None, (unfinished[:middle], unfinished[middle:])):
        _run_within_memory(language, half)


def _batch_size(spec: EngineSpec) -> int:
    return spec.config.arguments.get("max_num_seqs", 128 if spec.device == "gpu" else 16)
