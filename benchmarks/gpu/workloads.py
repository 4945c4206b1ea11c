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

# Long answers come last, because under ray.data.llm they would slow the start of whatever followed.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("choice", _FIVE[:1]),
        Workload("five", _FIVE),
        Workload("caption", ("Describe this photo.",), 64),
        Workload("essay", ("Describe this photo.",), 256),
    )
}
USUAL = ("choice", "five", "caption")

# By the language model's width: enough pictures for a minute or more on one H100.
_ROWS = {1024: 45_000, 4096: 7000, 5120: 5500}


def default_rows(width: int) -> dict[str, int]:
    return dict.fromkeys(WORKLOADS, _ROWS[min(_ROWS, key=lambda known: abs(known - width))])
