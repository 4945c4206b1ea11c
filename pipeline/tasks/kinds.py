"""The kinds of task. A new one is a subclass of Task in a file of its own, and a row here."""

from collections.abc import Collection

from pipeline.config.job import Job
from pipeline.config.names import find_column
from pipeline.config.task import TaskConfig
from pipeline.models.base import Family
from pipeline.tasks.choices import ChoicesTask
from pipeline.tasks.features import EmbeddingTask, HiddenStatesTask
from pipeline.tasks.order import check_order
from pipeline.tasks.prompts import TASKS, Prompter
from pipeline.tasks.schema import SchemaTask
from pipeline.tasks.task import Settings, Task
from pipeline.tasks.text import TextTask

# By the setting that selects each. A task with none of these answers in free text.
_KINDS: dict[str, type[Task]] = {
    "choices": ChoicesTask,
    "schema": SchemaTask,
    "hidden_states": HiddenStatesTask,
    "embedding": EmbeddingTask,
}


def kind_of(settings: Settings) -> type[Task]:
    """For a task's stored settings, or the fields of its TaskConfig."""
    return next((kind for name, kind in _KINDS.items() if settings.get(name) not in (None, False)), TextTask)


def resolve_tasks(job: Job, family: Family) -> dict[str, Task]:
    return {name: kind_of(vars(config))(name, job, family) for name, config in job.tasks.items()}


def check_columns(job: Job, columns: Collection[str]) -> list[str]:
    """Refuses tasks that read what neither these columns nor the job's other tasks give. Returns warnings."""
    if not find_column(TASKS, columns):
        check_order(job.tasks)
    prompters = [Prompter(name, config) for name, config in job.tasks.items()]
    return [warning for prompter in prompters for warning in prompter.check_columns(columns, job.media.measure)]


def prompted(job: Job) -> dict[str, TaskConfig]:
    """The tasks that ask the language model. The others need only the vision encoder."""
    return {name: config for name, config in job.tasks.items() if kind_of(vars(config)).has_prompt}
