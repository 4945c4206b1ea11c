"""Runs one batch of requests to its end: a left-padded prefill, then decoding of those still unfinished."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.nn.functional import pad

from pipeline.engines.requests import as_tensor
from pipeline.errors import RowError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.engines.transformers.language import LanguageModel
    from pipeline.engines.transformers.queue import QueuedCall


@torch.inference_mode()
def run_batch(language: LanguageModel, requests: Sequence[QueuedCall]) -> None:
    """Settles each request as soon as it ends."""
    model, device = language.model, language.device
    width = max(len(request.token_ids) for request in requests)
    gaps = [width - len(request.token_ids) for request in requests]
    mask = (torch.arange(width) >= torch.tensor(gaps)[:, None]).long().to(device)
    positions = torch.stack(
        [
            pad(language.positions(len(request.token_ids), request.placed), (gap, 0))
            for request, gap in zip(requests, gaps, strict=True)
        ],
        dim=-2,
    ).to(device)
    embeddings = _embed(language, requests, gaps)
    cache = None
    while True:
        output = model(
            inputs_embeds=embeddings,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=any(request.states for request in requests),
        )
        for row, request in enumerate(requests):
            if request.states:
                places = [gaps[row] + at for at in request.states.positions(request.token_ids)]
                states = torch.stack([output.hidden_states[layer][row, places] for layer in request.states.layers])
                request.settle(states.float().cpu().numpy())
        cache = output.past_key_values
        tokens = _step(requests, _within_schemas(requests, output.logits[:, -1].float()))
        going = [row for row, request in enumerate(requests) if not request.future.done()]
        if not going:
            return
        greatest = positions.movedim(-2, 0).flatten(1).amax(1, keepdim=True)
        positions = (greatest + 1).expand(*positions.shape[:-1], 1)
        if len(going) < len(requests):
            kept = torch.tensor(going, device=device)
            cache.reorder_cache(kept)
            tokens, mask, positions = tokens[kept], mask[kept], positions[..., kept, :]
            requests = [requests[row] for row in going]
        mask = pad(mask, (0, 1), value=1)
        embeddings = model.get_input_embeddings()(tokens[:, None])


def _embed(language: LanguageModel, requests: Sequence[QueuedCall], gaps: Sequence[int]) -> torch.Tensor:
    token_ids = torch.tensor([[0] * gap + request.token_ids for request, gap in zip(requests, gaps, strict=True)])
    table = language.model.get_input_embeddings()
    # A placeholder's id may lie outside the table. Its row is overwritten anyway.
    embeddings = table(token_ids.clamp(max=len(table.weight) - 1).to(language.device))
    copies: dict[str, torch.Tensor] = {}
    for row, (request, gap) in enumerate(zip(requests, gaps, strict=True)):
        for item in request.placed:
            if item.media.key not in copies:
                copies[item.media.key] = as_tensor(item.media.data, embeddings.dtype, language.device)
            places = torch.tensor(item.is_embedded).nonzero()[:, 0] + gap + item.offset
            embeddings[row, places.to(language.device)] = copies[item.media.key]
    return embeddings


def _within_schemas(requests: Sequence[QueuedCall], logits: torch.Tensor) -> torch.Tensor:
    for row, request in enumerate(requests):
        if request.sampling.schema:
            from pipeline.engines.transformers.guide import Guide

            request.guide = request.guide or Guide(request.family, request.sampling.schema, logits.shape[1])
            try:
                logits[row].masked_fill_(request.guide.forbidden().to(logits.device), -torch.inf)
            except RowError as error:
                request.settle(error)
    return logits


def _penalise_repeats(requests: Sequence[QueuedCall], logits: torch.Tensor) -> None:
    for row, request in enumerate(requests):
        if (penalty := request.sampling.repetition_penalty) != 1:
            seen = [token for token in {*request.token_ids, *request.answer.token_ids} if token < logits.shape[1]]
            values = logits[row, seen]
            logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)


def _step(requests: Sequence[QueuedCall], logits: torch.Tensor) -> torch.Tensor:
    """Give each request its next token, or its scores."""
    logprobs = logits.log_softmax(-1)  # as vLLM reports them: before the penalty and the temperature
    _penalise_repeats(requests, logits)
    tokens = logits.argmax(-1)
    if sampled := [row for row, request in enumerate(requests) if request.sampling.temperature > 0]:
        tokens[sampled] = _sample([requests[row] for row in sampled], logits[sampled].log_softmax(-1))
    for row, (token, finite) in enumerate(zip(tokens.tolist(), logprobs.amax(-1).isfinite().tolist(), strict=True)):
        request = requests[row]
        if not finite:
            request.settle(RowError("refused", "The model's output is not finite: try a wider model.dtype."))
        elif request.candidates is not None:
            request.settle(logprobs[row, request.candidates].tolist())
        else:
            likeliest = None
            if count := request.sampling.logprobs:
                shown = [token, *logprobs[row].topk(min(count, logprobs.shape[1])).indices.tolist()]
                likeliest = dict(zip(shown, logprobs[row, shown].tolist(), strict=True))
            request.answer.add(token, likeliest)
            if request.guide:
                request.guide.add(token)
            if request.answer.stopped or len(request.answer.token_ids) == request.max_tokens:
                request.settle(request.answer.finish(request.token_ids))
    return tokens


def _sample(requests: Sequence[QueuedCall], logprobs: torch.Tensor) -> torch.Tensor:
    """Each request draws from its own generator, so its sample does not depend on its neighbours."""
    vocabulary = logprobs.shape[1]
    settings = [
        (
            max(r.sampling.temperature, 1e-5),
            r.sampling.top_k or vocabulary,
            r.sampling.top_p,
            r.random.random(),
        )
        for r in requests
    ]
    temperature, top_k, top_p, draw = torch.tensor(settings, device=logprobs.device).T[..., None]
    ranked, order = logprobs.sort(dim=-1, descending=True, stable=True)
    beyond = torch.arange(vocabulary, device=logprobs.device) >= top_k
    chances = (ranked / temperature).masked_fill(beyond, -torch.inf).softmax(-1)
    chances = chances.masked_fill(chances.cumsum(-1) - chances >= top_p, 0)
    # Drawing in vocabulary order keeps the sample still when rounding swaps two near-equal ranks.
    chances = torch.zeros_like(chances).scatter(-1, order, chances)
    running = chances.cumsum(-1)
    reached = (running >= draw * running[:, -1:]) & (chances > 0)
    return reached.int().argmax(-1)
