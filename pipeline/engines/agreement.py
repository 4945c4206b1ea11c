"""Whether two greedy answers come from the same computation, up to rounding."""

from dataclasses import dataclass

from pipeline.engines.requests import Traced

# How far rounding moves a likely token's log-probability.
TOLERANCES = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.3}


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    reason: str
    gap: float = 0.0  # the most that the two differ on a token that either chose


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
            return Verdict(False, f"at token {step} one chose what the other finds unlikely", gap)
        # In this order `max` keeps a NaN.
        gap = max(*(abs(our_ratings[token] - their_ratings[token]) for token in (ours, theirs)), gap)
        if not gap <= tolerance:
            return Verdict(False, f"at token {step} the log-probabilities differ by {gap:.3f}", gap)
        if ours != theirs:
            return Verdict(True, f"they part at a near-tie at token {step}", gap)
    if len(split.token_ids) != len(stock.token_ids):
        return Verdict(False, "one answer ends where the other goes on", gap)
    return Verdict(True, "equal tokens", gap)
