"""Inside vLLM: what turns a stock multimodal model into one that takes finished embeddings.

The engine sends prompts that are already laid out, so no stock processor runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from vllm.inputs import mm_input
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.multimodal.parse import ModalityDataItems, MultiModalDataItems
from vllm.multimodal.processing import BaseDummyInputsBuilder, BaseMultiModalProcessor, BaseProcessingInfo

from pipeline.engines import plugin

_Model = TypeVar("_Model", bound=type)


@dataclass(frozen=True)
class Embedding:
    """One item of a request's `multi_modal_data`."""

    values: torch.Tensor  # [tokens, hidden], in the model's dtype
    offset: int
    is_embedded: tuple[bool, ...]
    grid: tuple[int, ...]


class EmbeddingsOnly:
    """Goes before a stock class. Loading, sharding, quantisation and LoRA stay the stock class's."""

    modalities: ClassVar[tuple[str, ...]] = ("image",)
    grid_field: ClassVar[str | None] = None  # the name under which the model reads Layout.grid

    supports_encoder_cudagraph = False
    supports_mm_device_do_normalize = False
    supports_tower_connector_lora = False

    def embed_multimodal(self, **kwargs: Any) -> list[torch.Tensor]:
        # Items of one shape arrive stacked, and others as a list.
        return list(kwargs.get("embeddings", ()))


def takes_embeddings(model: _Model) -> _Model:
    """Decorates an EmbeddingsOnly model, to replace the processor that it inherits."""
    info = type(f"{model.__name__}Info", (Info,), {"model": model})
    return MULTIMODAL_REGISTRY.register_processor(Processor, info=info, dummy_inputs=NoDummies)(model)


class Items(ModalityDataItems):
    def get_count(self) -> int:
        return len(self.data)

    def get(self, index: int) -> Embedding:
        return self.data[index]

    def get_processor_data(self) -> Mapping[str, object]:
        return {}

    def get_passthrough_data(self) -> Mapping[str, object]:
        return {}


class Info(BaseProcessingInfo):
    model: type[EmbeddingsOnly]

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return dict.fromkeys(self.model.modalities)

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        # This sizes the workers' embedding cache, which vLLM leaves out of its memory profile.
        return dict.fromkeys(self.model.modalities, min(seq_len, plugin.settings()["media_tokens"]))

    def parse_mm_data(self, mm_data: Mapping[str, Any], *, validate: bool = True) -> MultiModalDataItems:
        return MultiModalDataItems({kind: Items(items, kind) for kind, items in mm_data.items()})


class NoDummies(BaseDummyInputsBuilder):
    """There is no encoder to profile or warm up."""

    def get_dummy_text(self, mm_counts: Mapping[str, int]) -> str:
        return ""

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int], mm_options: Any) -> dict[str, Any]:
        return {}


class Processor(BaseMultiModalProcessor):
    requires_tokenizer = False

    def _get_mm_fields_config(self, hf_inputs: Any, hf_processor_mm_kwargs: Any) -> Mapping[str, Any]:
        return {}

    def _get_prompt_updates(self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> list[Any]:
        return []

    def apply(self, inputs: Any, timing_ctx: Any) -> Any:
        hashes = self._get_mm_hashes(inputs)
        embeddings = {kind: items.get_all() for kind, items in inputs.mm_data_items.items()}
        fields = {kind: [self._fields(item) for item in items] for kind, items in embeddings.items()}
        return mm_input(
            prompt_token_ids=list(inputs.prompt),
            mm_kwargs=MultiModalKwargsItems(_without_sent(fields, hashes, inputs.cache)),
            mm_hashes=hashes,
            mm_placeholders={kind: [_place(item) for item in items] for kind, items in embeddings.items()},
        )

    def _fields(self, item: Embedding) -> MultiModalKwargsItem:
        fields = {"embeddings": MultiModalFieldElem(item.values, MultiModalBatchedField())}
        if name := self.info.model.grid_field:
            # After a prefix-cache hit the workers get only the fields that stay on the CPU.
            fields[name] = MultiModalFieldElem(torch.tensor(item.grid), MultiModalBatchedField(keep_on_cpu=True))
        return MultiModalKwargsItem(fields)


def _place(item: Embedding) -> PlaceholderRange:
    mask = None if all(item.is_embedded) else torch.tensor(item.is_embedded)
    return PlaceholderRange(offset=item.offset, length=len(item.is_embedded), is_embed=mask)


def _without_sent(
    fields: Mapping[str, Sequence[Any]], hashes: Mapping[str, Sequence[str]], cache: Any
) -> Mapping[str, Sequence[Any]]:
    """Put None for each item that the engine core already holds."""
    if cache is None:
        return fields
    try:
        # The core mirrors this order, and touching first keeps one item from evicting its neighbour.
        for keys in hashes.values():
            for key in keys:
                cache.touch_sender_cache_item(key)
        return {
            kind: [cache.get_and_update_item((item, []), key)[0] for item, key in zip(items, hashes[kind], strict=True)]
            for kind, items in fields.items()
        }
    finally:
        cache.release_sender_touches()
