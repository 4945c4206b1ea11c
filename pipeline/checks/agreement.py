"""Whether two greedy answers come from the same computation, up to rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.engines.requests import Traced

# How far rounding moves a likely token's log-probability.
TOLERANCES = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.3}


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    reason: str
    gap: float = 0.0  # the most that the two differ on a token that either chose
    token: int | None = None  # the step at which they are further apart than the limit
    rounding: bool = False  # rounding alone was shown to give either side's ratings of that step


def judge(split: Traced, stock: Traced, tolerance: float) -> Verdict:
    """Answers may part at a near-tie: a step where both sides rate both choices alike."""
    if split.prompt_ids != stock.prompt_ids:
        pairs = zip(split.prompt_ids, stock.prompt_ids, strict=False)
        lengths = len(split.prompt_ids), len(stock.prompt_ids)
        place = next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), min(lengths))
        return Verdict(False, f"the prompts ({lengths[0]} and {lengths[1]} tokens) differ at token {place}")
    gap = 0.0
    steps = zip(split.token_ids, stock.token_ids, split.logprobs, stock.logprobs, strict=False)
    for step, (ours, theirs, our_ratings, their_ratings) in enumerate(steps):
        if ours not in their_ratings or theirs not in our_ratings:
            return Verdict(False, f"at token {step} one chose what the other finds unlikely", gap, step)
        # In this order `max` keeps a NaN.
        gap = max(*(abs(our_ratings[token] - their_ratings[token]) for token in (ours, theirs)), gap)
        if not gap <= tolerance:
            return Verdict(False, f"at token {step} the log-probabilities differ by {gap:.3f}", gap, step)
        if ours != theirs:
            return Verdict(True, f"they part at a near-tie at token {step}", gap)
    if len(split.token_ids) != len(stock.token_ids):
        return Verdict(False, "one answer ends where the other goes on", gap)
    return Verdict(True, "equal tokens", gap)


def reconsider(verdict: Verdict, split: Traced, stock: Traced, nudged: Sequence[Traced], tolerance: float) -> Verdict:
    """Forgive a difference only if the split side, with its embeddings rounded other ways, shows both outcomes.

    A router that rates two experts alike makes such a jump. The same outcome every time is a fault, whichever it is.
    """
    step = verdict.token
    if step is None or not all(any(_alike(one, side, step, tolerance) for one in nudged) for side in (split, stock)):
        return verdict
    reason = f"{verdict.reason}, but rounding decides there: mmpipe gives both outcomes as its embeddings are rounded"
    return replace(verdict, agrees=True, reason=reason, rounding=True)


def _alike(one: Traced, other: Traced, step: int, tolerance: float) -> bool:
    """Many tries must not widen the limit, so all shared likely tokens are held to half of it."""
    if len(one.token_ids) <= step or one.token_ids[:step] != other.token_ids[:step]:
        return False
    ours, theirs = one.logprobs[step], other.logprobs[step]
    shared = ours.keys() & theirs.keys()
    chosen = {one.token_ids[step], other.token_ids[step]}
    return chosen <= shared and all(abs(ours[token] - theirs[token]) < tolerance / 2 for token in shared)
