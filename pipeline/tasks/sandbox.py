"""Jinja for prompts: a field comes before Python's method of the same name, and a row's rendering is bounded."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import StrictUndefined, Template, Undefined, meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from pipeline.tasks.values import is_null, readable, spelt_number, to_json, to_text

MAX_STEPS = 250_000  # turns of loops, and calls
MAX_BUILT = 50_000_000  # characters, over all the values that a template computes
_MAX_BITS = 16_384  # of a whole number
_ITEM = 32  # an item of a list counts as so many characters


class OverLimitError(Exception):
    pass


class _Budget:
    """What one rendering has used."""

    steps = built = 0

    def step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise OverLimitError(f"it loops or calls more than {MAX_STEPS:,} times")

    def allow(self, size: int) -> None:
        if self.built + size > MAX_BUILT:
            raise OverLimitError(f"it builds more than {MAX_BUILT:,} characters")

    def spend(self, size: int) -> None:
        self.allow(size)
        self.built += size


_budget: ContextVar[_Budget] = ContextVar("budget")


def _size(value: Any) -> int:
    """About the length of the value in print. The count stops once it is over the limit."""
    size, waiting = 0, [value]
    while waiting and size <= MAX_BUILT:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, list | tuple | dict):
            size += _ITEM * len(value)
            waiting += [*value, *value.values()] if isinstance(value, dict) else value
    return size


def _foreseen(name: str, subject: Any, arguments: list[Any]) -> int:
    """The most that a filter or method can build, for those whose result can dwarf what they are given."""
    numbers = [abs(argument) for argument in arguments if isinstance(argument, int)]
    widest = max([*numbers, *(len(argument) for argument in arguments if isinstance(argument, str))], default=0)
    if name in ("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"):
        return widest * (_ITEM if name in ("batch", "slice") else 1)
    if name in ("round", "lipsum"):
        return max(numbers, default=0) * 1000
    if name in ("indent", "expandtabs") and isinstance(subject, str):
        return widest * (1 + subject.count("\n" if name == "indent" else "\t"))
    if name == "tojson":
        return widest * _size(subject) // _ITEM
    if name == "replace" and isinstance(subject, str) and len(arguments) > 1:
        return subject.count(str(arguments[0])) * len(str(arguments[1]))
    if name == "join" and arguments:
        items, between = (arguments[0], subject) if isinstance(subject, str) else (subject, arguments[0])
        return len(items) * _size(between)
    if name in ("format", "format_map") and isinstance(subject, str):
        widths = re.findall(r"(?:%[-+ #]*|\{[^{}]*:[^{}\d]*)(\d*)\.?(\d*)", subject)
        given = sum(numbers) if re.search(r"%[-+ #.\d]*\*|:[^{}]*\{", subject) else 0
        return given + sum(int(digits[:20] or 0) for pair in widths for digits in pair)
    return 0


def _built(value: Any) -> Any:
    """Count a value that the template has computed."""
    budget = _budget.get()
    if isinstance(value, Iterator) and not hasattr(value, "cycle"):  # Jinja's `loop` is an iterator too
        value = list(_turns(value))
    budget.spend(_size(value))
    return readable(value)


def _turns(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(function, "jinja_pass_arg")  # Jinja puts its own context first

    @wraps(function)
    def bounded(*arguments: Any, **named: Any) -> Any:
        _budget.get().allow(_foreseen(name, arguments[skipped], [*arguments[skipped + 1 :], *named.values()]))
        return _built(function(*arguments, **named))

    return bounded


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, keep_trailing_newline=True, finalize=to_text, optimized=False)
        self.functions, self.globals = self.globals, {}  # a template gets those that it calls
        self.filters = {name: _bounded(name, function) for name, function in self.filters.items()}
        self.filters |= {"_built": _built, "_turns": _turns, "_text": to_text, "_number": spelt_number}
        self.tests["none"] = is_null
        self.policies["json.dumps_function"] = to_json

    def concat(self, pieces: Iterable[str]) -> str:  # type: ignore[override]
        pieces = list(pieces)
        _budget.get().spend(sum(map(len, pieces)))
        return "".join(pieces)

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = super().getitem(obj, argument)
        is_method = callable(value) and not isinstance(value, Undefined)
        is_missing = isinstance(value, StrictUndefined) and isinstance(obj, dict)  # Jinja would name its class
        return self.undefined(f"the value has no field {argument!r}") if is_method or is_missing else value

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:  # type: ignore[override]
        budget = _budget.get()
        budget.step()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        name = "lipsum" if function is self.functions["lipsum"] else getattr(method, "__name__", "")
        budget.allow(_foreseen(name, getattr(method, "__self__", None), [*arguments, *named.values()]))
        return _built(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = (abs(left) > 1) * left.bit_length() * right if operator == "**" else left.bit_length()
            if bits > _MAX_BITS:
                raise OverLimitError(f"it computes a number of more than {_MAX_BITS:,} bits")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            _budget.get().allow(times * _size(repeated))
        elif operator == "%":
            _budget.get().allow(_foreseen("format", left, list(right) if isinstance(right, tuple) else [right]))
        return _built(super().call_binop(context, operator, left, right))


class _Rewriter(NodeTransformer):
    """Sends what Jinja would compile to bare Python through the sandbox."""

    def __init__(self) -> None:
        self.called: set[str] = set()
        self.fields: set[str] = set()

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        self.fields.add(node.attr)
        return nodes.Getitem(self.visit(node.node), nodes.Const(node.attr), node.ctx)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        function, node.node = node.node, nodes.Const(None)
        if isinstance(function, nodes.Name):
            self.called.add(function.name)
        self.generic_visit(node)
        node.node = self.generic_visit(function)  # type: ignore[assignment]  # `row.items()` stays a method
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_turns", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_through("_built", _through("_text", part)) for part in node.nodes]
        return node

    def _literal(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _through("_built", node)

    visit_List = visit_Tuple = visit_Dict = _literal


class _ConditionRewriter(_Rewriter):
    """Text counts as the number that it spells where it is compared with a number as written, as in `price > 10`."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        sides: list[nodes.Compare | nodes.Operand] = [node, *node.ops]
        numeric = [_is_number(side.expr) for side in sides]
        self.generic_visit(node)
        for side, is_number in zip(sides, numeric, strict=True):
            if any(numeric) and not is_number:
                side.expr = _through("_number", side.expr)
        return node


def _is_number(node: nodes.Node) -> bool:
    """Or a boolean, or a list of either."""
    if isinstance(node, nodes.Neg | nodes.List | nodes.Tuple):
        return {*map(_is_number, node.iter_child_nodes())} == {True}
    return isinstance(node, nodes.Const) and isinstance(node.value, int | float)


def _through(name: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None)


_SANDBOX = _Sandbox()


class BoundedTemplate:
    """Raises TemplateSyntaxError for bad source, and OverLimitError for one that is nested too deeply."""

    def __init__(self, source: str, is_condition: bool = False) -> None:
        rewriter = _ConditionRewriter() if is_condition else _Rewriter()
        _budget.set(_Budget())  # Jinja works out constant expressions while it compiles
        try:
            tree = rewriter.visit(_SANDBOX.parse(source)).set_environment(_SANDBOX).set_lineno(1)
            functions = {name: _SANDBOX.functions[name] for name in rewriter.called & _SANDBOX.functions.keys()}
            self.variables = frozenset(meta.find_undeclared_variables(tree) - functions.keys())
            self._template: Template = _SANDBOX.from_string(tree, functions)
        except (RecursionError, SyntaxError, MemoryError):  # the last two are Python's own parser giving up
            raise OverLimitError("its brackets or blocks are nested too deeply") from None

    def render(self, values: Mapping[str, Any]) -> str:
        _budget.set(_Budget())
        return self._template.render({name: readable(value) for name, value in values.items()})
