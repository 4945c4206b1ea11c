"""The sums behind an evaluation. scikit-learn and SciPy take seconds to import, so only `evaluate` imports this."""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score, roc_curve

from pipeline.report.distributions import MAX_LABELS
from pipeline.tasks.values import Label

Figures = dict[str, Any]

_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_YES_AND_NO = {"yes": "1", "true": "1", "no": "0", "false": "0"}


def matches(answer: object, truth: object) -> bool:
    """Case, spacing and a last full stop aside. `Yes` is true and 1, and `7.0` is the number 7 but not the text `7`."""
    if answer is None:
        return False
    texts = [_plain(answer), _plain(truth)]
    if texts[0] == texts[1]:
        return True
    if isinstance(answer, str) and isinstance(truth, str | Label) and _YES_AND_NO.keys().isdisjoint(texts):
        return False
    return (number := as_number(answer)) is not None and number == as_number(truth)


def as_number(value: object) -> Decimal | None:
    """`1,234` is none, since its comma may be a decimal point."""
    try:
        number = Decimal(_YES_AND_NO.get(text := _plain(value), text))
    except InvalidOperation:
        return None
    return None if number.is_nan() else number


def are_numbers(answers: Sequence[object]) -> bool:
    """Or booleans. A field's answers are all of one type, but for nulls."""
    return any(isinstance(answer, int | float) for answer in answers)


def as_choices(truths: Sequence[object], choices: Sequence[str]) -> list[str]:
    """Each truth as the choice that it matches, or else as text."""
    found = {choice: choice for choice in choices}
    for text, truth in {str(truth): truth for truth in truths}.items():
        found.setdefault(text, next((choice for choice in choices if matches(choice, truth)), text))
    return [found[str(truth)] for truth in truths]


def accuracy(right: Sequence[bool]) -> Figures:
    interval = binomtest(sum(right), len(right)).proportion_ci(0.95, method="wilson")
    return {"right": sum(right), "accuracy": sum(right) / len(right), "interval": list(map(float, interval))}


def confusion(answers: Sequence[str], truths: Sequence[str]) -> dict[str, dict[str, int]]:
    """Rows by their truth, and then by their answer."""
    table: dict[str, dict[str, int]] = {}
    for (truth, answer), count in sorted(Counter(zip(truths, answers, strict=True)).items()):
        table.setdefault(truth, {})[answer] = count
    return table


def text_scores(answers: Sequence[object], truths: Sequence[object], right: Sequence[bool]) -> Figures:
    """With a confusion table if the truths are a few labels that recur. Only text has letters to compare."""
    wanted = list(map(_plain, truths))
    given = [truth if good else _plain(answer) for answer, truth, good in zip(answers, wanted, right, strict=True)]
    figures: Figures = {
        "exact": float(np.mean([str(answer) == str(truth) for answer, truth in zip(answers, truths, strict=True)])),
        "edit_similarity": float(np.mean(list(map(Levenshtein.normalized_similarity, given, wanted)))),
        "character_error_rate": sum(map(Levenshtein.distance, given, wanted)) / sum(map(len, wanted)),
    }
    if are_numbers(answers):
        figures = {}
    if len(labels := dict(zip(wanted, truths, strict=True))) <= min(MAX_LABELS, len(wanted) // 2):
        named = {
            answer: next((label for label, truth in labels.items() if matches(answer, truth)), "(other)")
            for answer in set(answers)
        }
        found = [truth if good else named[answer] for answer, truth, good in zip(answers, wanted, right, strict=True)]
        figures["confusion"] = confusion(found, wanted)
    return figures


def by_threshold(confidences: Sequence[float], right: Sequence[bool]) -> list[Figures]:
    """What is left when only the answers of at least some probability are kept."""
    sure, good = np.array(confidences), np.array(right)
    return [
        {
            "threshold": threshold,
            "rows": len(kept := good[sure >= threshold]),
            "coverage": len(kept) / len(good),
            "precision": float(kept.mean()) if len(kept) else None,
        }
        for threshold in _THRESHOLDS
    ]


def separation(shares: Sequence[Mapping[str, float]], truths: Sequence[str], choices: Sequence[str]) -> Figures:
    """How well each choice's probability tells its rows from the rest, where there are both."""
    found = {}
    for choice in choices:
        own, share = np.array(truths) == choice, np.array([each[choice] for each in shares])
        if 0 < own.sum() < len(own):
            found[choice] = {"auc": float(roc_auc_score(own, share)), **_best_threshold(own, share)}
    return {"auc": float(np.mean([each["auc"] for each in found.values()])) if found else None, "by_choice": found}


def _best_threshold(own: np.ndarray, share: np.ndarray) -> Figures:
    """It lies between two rows' probabilities, and has the fewest digits that part them."""
    false, true, levels = (values[1:] for values in roc_curve(own, share, drop_intermediate=False))
    best = int(np.argmax(true * own.sum() - false * (~own).sum()))
    high, low = float(levels[best]), float(np.append(levels, 0)[best + 1])
    rounded = (round((low + high) / 2, digits) for digits in range(1, 18))
    threshold = next((each for each in rounded if low < each < high), high)
    return {"best_threshold": threshold, "accuracy": float(np.mean((share >= threshold) == own))}


def paired_test(first: Sequence[bool], second: Sequence[bool]) -> Figures:
    """McNemar's exact test, on whether each of two tasks got the same rows right."""
    pairs = Counter(zip(first, second, strict=True))
    ahead, behind = pairs[True, False], pairs[False, True]
    p_value = float(binomtest(ahead, ahead + behind).pvalue) if ahead + behind else 1.0
    return {"rows": len(first), "only_first_right": ahead, "only_second_right": behind, "p_value": p_value}


def _plain(value: object) -> str:
    text = " ".join(unicodedata.normalize("NFKC", "" if value is None else str(value)).casefold().split())
    return text.removesuffix(".") or text
