"""Which stored requests may hold prompts that an earlier release worded wrongly.

Such a table is built again from its stored rows. A prompt that comes out the same keeps its key, and so its answer.
"""

import re

import pyarrow as pa
from jinja2.defaults import DEFAULT_NAMESPACE

from pipeline.config.names import find_column
from pipeline.tasks.task import Task

PROMPT_RULES = 1  # stored with each table of requests; 0.1.0 stored none


def may_be_misworded(task: Task, columns: pa.Schema) -> bool:
    """Whether 0.1.0 could have written any of this task's prompts differently, for rows with these columns."""
    config = task.config
    if not task.has_prompt:
        return False
    stops_thinking = task.unthinking and (
        config.prompt is None or task.family_for(config.max_tokens) is task.unthinking
    )
    has_turns = config.prompt is None or config.system is not None or config.examples or task.constrained
    if stops_thinking or task.undeclared_stops or task.overlap or (has_turns and task.family.chat.tells_roles_apart):
        return True
    variables = task.prompter().variables
    if variables and re.search(r"\btojson\b|(\bis|\bnot|=) *[Nn]one\b", f"{config.prompt} {config.system}"):
        return True
    read = (columns.field(column).type for name in variables if (column := find_column(name, columns.names)))
    return not variables.isdisjoint({"row", *DEFAULT_NAMESPACE}) or not all(map(_printed_plainly, read))


def _printed_plainly(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return not (pa.types.is_floating(kind) or pa.types.is_nested(kind) or "binary" in str(kind))
