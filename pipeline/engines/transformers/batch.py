"""Runs one batch of requests to its end: a left-padded prefill, then decoding of those still unfinished."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch.nn.functional import pad

from pipeline.engines.requests import as_tensor
from pipeline.engines.transformers.sequences import Sequences
from pipeline.errors import RowError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from pipeline.engines.choices import Scores, Tokens
    from pipeline.engines.transformers.language import LanguageModel
    from pipeline.engines.transformers.queue import QueuedCall
    from pipeline.records import Sampling

    _Branch = tuple[int, QueuedCall, Tokens]  # a row of some Sequences, and the tokens after its request's prompt

_LEAST_BRANCHES = 8  # that are read together, however small the batch


@torch.inference_mode()
def run_batch(language: LanguageModel, requests: Sequence[QueuedCall]) -> None:
    """Settles each request as soon as it ends."""
    device = language.device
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
    sequences = Sequences(language.model, mask, positions)
    output = sequences.read(_embed(language, requests, gaps), any(request.states for request in requests))
    for row, request in enumerate(requests):
        if request.states:
            places = [gaps[row] + at for at in request.states.positions(request.token_ids)]
            states = torch.stack([output.hidden_states[layer][row, places] for layer in request.states.layers])
            request.settle(states.float().cpu().numpy())
    logits = output.logits[:, -1].float()
    _score_trees(sequences, requests, logits)
    while True:
        tokens = _step(requests, _within_schemas(requests, logits))
        going = [row for row, request in enumerate(requests) if not request.future.done()]
        if not going:
            return
        requests = [requests[row] for row in going]
        logits = sequences.extend(going, tokens[going])


def _score_trees(prompts: Sequences, requests: Sequence[QueuedCall], logits: torch.Tensor) -> None:
    """Every branch of a tree goes on from a copy of its parent's cache, and so costs one token."""
    scores: dict[QueuedCall, Scores] = {request: {} for request in requests if request.tree}
    most = max(len(requests), _LEAST_BRANCHES)
    waiting: list[tuple[Sequences, list[_Branch]]] = []

    def note(read: Sequences, branches: Sequence[_Branch], logprobs: torch.Tensor) -> None:
        children = []
        for (row, request, prefix), values in zip(branches, logprobs, strict=True):
            if values.isnan().any():
                request.settle(_not_finite())
            elif not request.future.done():
                paths = [(*prefix, token) for token in request.tree[prefix]]
                scores[request].update(zip(paths, values[request.tree[prefix]].tolist(), strict=True))
                children += [(row, request, path) for path in paths if path in request.tree]
        waiting.extend((read, children[start : start + most]) for start in range(0, len(children), most))

    if roots := [(row, request, ()) for row, request in enumerate(requests) if request.tree]:
        note(prompts, roots, logits[[row for row, _, _ in roots]].log_softmax(-1))
    while waiting:
        parent, branches = waiting.pop()
        read, tokens = parent.copy(), torch.tensor([path[-1] for _, _, path in branches], device=logits.device)
        logprobs = read.extend([row for row, _, _ in branches], tokens).log_softmax(-1)
        note(read, [(row, request, path) for row, (_, request, path) in enumerate(branches)], logprobs)
    for request, found in scores.items():
        request.settle(found)


def _not_finite() -> RowError:
    return RowError("refused", "The model's output is not finite: try a wider model.dtype.")


def _embed(language: LanguageModel, requests: Sequence[QueuedCall], gaps: Sequence[int]) -> torch.Tensor:
    token_ids = torch.tensor([[0] * gap + request.token_ids for request, gap in zip(requests, gaps, strict=True)])
    table = language.model.get_input_embeddings()
    # A placeholder's id may lie outside the table. Its row is overwritten anyway.
    embeddings = table(token_ids.clamp(max=len(table.weight) - 1).to(language.device))
    if more := language.family.embedding_width - language.family.hidden_size:
        embeddings = pad(embeddings, (0, more))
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
    """Give each request its next token."""
    logprobs = logits.log_softmax(-1)  # as vLLM reports them: before the penalty and the temperature
    _penalise_repeats(requests, logits)
    tokens = logits.argmax(-1)
    if sampled := [row for row, request in enumerate(requests) if request.sampling.temperature > 0]:
        tokens[sampled] = _sample([requests[row] for row in sampled], logits[sampled].log_softmax(-1))
    for row, (token, finite) in enumerate(zip(tokens.tolist(), logprobs.amax(-1).isfinite().tolist(), strict=True)):
        request = requests[row]
        if not finite:
            request.settle(_not_finite())
        elif not request.future.done():
            request.answer.add(token, _reported(request.sampling, token, logprobs[row]))
            if request.guide:
                request.guide.add(token)
            if request.answer.stopped or len(request.answer.token_ids) == request.max_tokens:
                request.settle(request.answer.finish(request.token_ids))
    return tokens


def _reported(sampling: Sampling, token: int, logprobs: torch.Tensor) -> dict[int, float] | None:
    if sampling.logprobs:
        shown = [token, *logprobs.topk(min(sampling.logprobs, len(logprobs))).indices.tolist()]
    elif sampling.watched is not None:
        shown = [token, *sampling.watched]
    else:
        return None
    return dict(zip(shown, logprobs[shown].tolist(), strict=True))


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
