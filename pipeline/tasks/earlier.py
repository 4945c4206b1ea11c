"""`tasks` in a prompt or a condition: the row's answers to the job's other tasks, as far as they are known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from pipeline.errors import RowError
from pipeline.tasks.values import Null, readable

SKIPPED = "skipped"  # the finish_reason of a task that was not asked of a row


class SkipRow(Exception):
    """The task is not to be asked of this row."""


class NotYetKnown(Exception):
    """The request depends on an answer that has yet to come."""


class _Skipped(Null):
    """A null that no comparison holds for, and that skips a prompt which would show it."""

    __slots__ = ()

    def _false(self, _: object) -> Any:
        return False

    def _skip(self, *_: object) -> NoReturn:
        raise SkipRow

    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _false
    __str__ = __iter__ = __len__ = __int__ = __float__ = __round__ = _fail_with_undefined_error = _skip
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __call__ = _skip


@dataclass(frozen=True)
class Known:
    """One task's output columns for the rows of a shard."""

    values: list[Any]
    infos: list[dict[str, Any]]
    settled: list[bool]


@dataclass(frozen=True)
class EarlierAnswers:
    """Its fields start with `_`, which the sandbox keeps from templates."""

    _tasks: Mapping[str, object]
    _known: Callable[[str], Known | None]
    _row: int

    def __getitem__(self, column: str) -> Any:
        name = task_of(column, self._tasks)
        if name is None:
            raise KeyError(column)
        if not ((known := self._known(name)) and known.settled[self._row]):
            raise NotYetKnown
        info = known.infos[self._row]
        if column != name:
            return readable(info)
        if error := info["error"]:
            raise RowError("earlier_task_failed", f"Task {name!r} failed on this row, with {error['code']}.")
        return _Skipped() if info["finish_reason"] == SKIPPED else readable(known.values[self._row])


def task_of(column: object, tasks: Mapping[str, object]) -> str | None:
    """The task that writes this output column."""
    return next((name for name in (str(column), str(column).removesuffix("_info")) if name in tasks), None)
