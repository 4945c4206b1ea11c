"""Which tasks read which others' answers, and so in what order they are asked."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter

from jinja2 import Environment, nodes

from pipeline.config.task import TaskConfig
from pipeline.errors import ConfigError
from pipeline.tasks.earlier import task_of
from pipeline.tasks.prompts import TASKS, Prompter, Template

Tasks = Mapping[str, TaskConfig]


def needs(tasks: Tasks) -> dict[str, set[str]]:
    """For each task, those that it reads. A task comes after these, unless there is a circle."""
    graph = {
        name: {task for own in _readers(name, config) for read in _reads(_tree(own)) if (task := task_of(read, tasks))}
        for name, config in tasks.items()
    }
    with suppress(CycleError):  # `check_order` refuses it, once it is known that `tasks` is not the input's column
        return {name: graph[name] for name in TopologicalSorter(graph).static_order()}
    return graph


def check_order(tasks: Tasks) -> None:
    """Refuse what would otherwise skip or fail every row."""
    choices = {name: config.choices for name, config in tasks.items()}
    for name, config in tasks.items():
        for template in _readers(name, config):
            check_reads(template, choices)
    try:
        TopologicalSorter(needs(tasks)).prepare()
    except CycleError as error:
        circle = ", which reads ".join(map(repr, reversed(error.args[1])))
        raise ConfigError(f"The tasks read one another's answers in a circle: {circle}.") from None


def check_reads(template: Template, choices: Mapping[str, Sequence[str] | None]) -> None:
    """Refuse a task or a choice that does not exist. `choices` has an entry for every task."""
    setting, tree = template.setting, _tree(template)
    reads = _reads(tree)
    if len(reads) < sum(node.name == TASKS for node in tree.find_all(nodes.Name)):
        raise ConfigError(f"{setting} must name each task that it reads, as in `tasks.{next(iter(choices), 'NAME')}`.")
    for name in reads:
        if not task_of(name, choices):
            raise ConfigError(f"{setting} reads tasks.{name}, which the job lacks; {_hint(name, list(choices))}")
    check_choices(template, {f"{TASKS}.{name}": own for name, own in choices.items()})


def check_choices(template: Template, choices: Mapping[str, Sequence[str] | None]) -> None:
    """Refuse a comparison with a label that is no choice. A key of `choices` is a variable, or `tasks.NAME`."""
    for name, value in _comparisons(_tree(template)):
        if (own := choices.get(name)) and value not in own:
            raise ConfigError(
                f"{template.setting} compares {name} with {value!r}, which is not one of its choices; "
                + _hint(str(value), list(own))
            )


def _readers(name: str, config: TaskConfig) -> list[Template]:
    return [template for template in Prompter(name, config).templates if TASKS in template.variables]


def _tree(template: Template) -> nodes.Template:
    return Environment().parse(template.source)


def _read(node: nodes.Node) -> str | None:
    """NAME, for `tasks.NAME` and `tasks["NAME"]`."""
    if isinstance(node, nodes.Getattr | nodes.Getitem) and node.node == nodes.Name(TASKS, "load"):
        if isinstance(node, nodes.Getattr):
            return node.attr
        return str(node.arg.value) if isinstance(node.arg, nodes.Const) else None
    return None


def _reads(tree: nodes.Template) -> list[str]:
    return list(filter(None, map(_read, tree.find_all((nodes.Getattr, nodes.Getitem)))))


def _comparisons(tree: nodes.Template) -> Iterator[tuple[str, object]]:
    for node in tree.find_all(nodes.Compare):
        name = node.expr.name if isinstance(node.expr, nodes.Name) else f"{TASKS}.{_read(node.expr) or ''}"
        operand = node.ops[0]
        if isinstance(operand.expr, nodes.List | nodes.Tuple):
            values = operand.expr.items
        else:
            values = [operand.expr] if operand.op in ("eq", "ne") else []
        for value in values:
            if isinstance(value, nodes.Const) and value.value is not None:
                yield name, value.value


def _hint(word: str, known: list[str]) -> str:
    nearest = get_close_matches(word, known, 1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(map(repr, known[:20]))}."
