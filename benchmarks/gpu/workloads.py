"""What is asked of each picture."""

from dataclasses import dataclass
from typing import Any

CHOICES = ("yes", "no")


@dataclass(frozen=True)
class Workload:
    name: str
    questions: tuple[str, ...]
    tokens: int = 1  # of an answer; 1 is a choice

    @property
    def tasks(self) -> dict[str, Any]:
        answer = {"choices": list(CHOICES)} if self.tokens == 1 else {"max_tokens": self.tokens}
        return {f"answer{number}": {"prompt": text} | answer for number, text in enumerate(self.questions)}


_FIVE = ("Is this a photo?", "Is this the cat?", "Is this the dog?", "Is the photo old?", "Is this image red?")

# The caption comes last, because under ray.data.llm its long answers would slow the start of whatever followed.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("choice", _FIVE[:1]),
        Workload("five", _FIVE),
        Workload("caption", ("Describe this photo.",), 64),
    )
}

# Pictures that leave an H100 some 15 s of steady work, by the language model's width.
_ROWS = {
    1024: {"choice": 20_000, "five": 11_000, "caption": 16_000},
    4096: {"choice": 2500, "five": 2000, "caption": 3000},
    5120: {"choice": 1400, "five": 1200, "caption": 1400},
}


def default_rows(width: int) -> dict[str, int]:
    return _ROWS[min(_ROWS, key=lambda known: abs(known - width))]
