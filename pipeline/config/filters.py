"""`input.filter`: comparisons of columns with values, joined by and, or and not."""

import ast
import datetime
import decimal
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.config.names import find_column
from pipeline.errors import ConfigError, RowError

Term = Callable[[Mapping[str, Any]], Any]

_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"\s*[+-]?(\d+([,\s]\d+)*(\.\d*)?|\.\d+)([eE][+-]?\d+)?\s*")  # `1,200` is then refused
_TOKENS = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]+)`|(?<![<>=!])=(?!=)|<>|\w+""")


class Filter:
    """The expression is parsed as Python but never run as Python."""

    def __init__(self, expression: str) -> None:
        self.columns: list[str] = []
        self._quoted: dict[str, str] = {}
        try:
            tree = ast.parse(_TOKENS.sub(self._respell, expression).strip().replace("\n", " "), mode="eval")
            self._test = self._condition(tree.body)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            self.columns = []
        if not self.columns:
            raise ConfigError(
                f"input.filter {expression[:200]!r} is not understood: "
                "write comparisons such as width >= 512 and lang in ['en', 'de']."
            )

    def keeps(self, row: Mapping[str, Any]) -> bool:
        try:
            return self._test(row)
        except (TypeError, ValueError, ArithmeticError) as error:
            raise RowError("bad_row", f"input.filter cannot judge this row ({error})") from None

    def _respell(self, token: re.Match[str]) -> str:
        """Accept SQL's spellings, and `any name` in backticks."""
        if token[2]:
            alias = f"_quoted_{len(self._quoted)}"
            self._quoted[alias] = token[2]
            return alias
        if token[0].lower() in ("and", "or", "not", "in", "is"):
            return token[0].lower()
        return {"=": "==", "<>": "!="}.get(token[0], token[0])

    def _condition(self, node: ast.expr) -> Term:
        if isinstance(node, ast.BoolOp):
            parts = [self._condition(value) for value in node.values]
            combine = all if isinstance(node.op, ast.And) else any
            return lambda row: combine(part(row) for part in parts)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            inner = self._condition(node.operand)
            return lambda row: not inner(row)
        if isinstance(node, ast.Compare):
            terms = [self._term(item) for item in (node.left, *node.comparators)]
            links = list(zip(map(type, node.ops), terms, terms[1:], strict=False))
            quoted = any(isinstance(item, ast.Constant) for item in (node.left, *node.comparators))
            return lambda row: all(_compare(kind, left(row), right(row), quoted) for kind, left, right in links)
        flag = self._term(node)
        return lambda row: _equal(flag(row), True)

    def _term(self, node: ast.expr) -> Term:
        if isinstance(node, ast.Name) and node.id.lower() in _WORDS:
            return lambda row: _WORDS[node.id.lower()]
        if isinstance(node, ast.Name):
            name = self._quoted.get(node.id, node.id)
            self.columns.append(name)
            return lambda row: row.get(find_column(name, row) or name)
        if isinstance(node, ast.Attribute):
            parent = self._term(node.value)
            return lambda row: value.get(node.attr) if isinstance(value := parent(row), dict) else None
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            items = [self._term(item) for item in node.elts]
            return lambda row: [item(row) for item in items]
        constant = ast.literal_eval(node)
        return lambda row: constant


def _compare(kind: type[ast.cmpop], left: Any, right: Any, quoted: bool) -> bool:
    """Two text columns are ordered as numbers if either holds one. A `quoted` text is compared as text."""
    if kind in (ast.Eq, ast.Is, ast.NotEq, ast.IsNot):
        return _equal(left, right) == (kind in (ast.Eq, ast.Is))
    if kind in (ast.In, ast.NotIn):
        if isinstance(right, str):
            return (left is not None and str(left) in right) == (kind is ast.In)
        return any(_equal(left, item) for item in right or ()) == (kind is ast.In)
    if left in (None, "") or right in (None, ""):
        return False
    if isinstance(left, str) and isinstance(right, str) and not quoted and any(map(_NUMBER.fullmatch, (left, right))):
        left, right = _like(left, 0), _like(right, 0)
    return _ORDERS[kind](_like(left, right), _like(right, left))


def _equal(left: Any, right: Any) -> bool:
    if left in (None, "") or right in (None, ""):
        return left in (None, "") and right in (None, "")
    try:
        return bool(_like(left, right) == _like(right, left))
    except ValueError:
        return False


def _like(value: Any, other: Any) -> Any:
    """Text, such as a CSV cell, as the type that it is compared with."""
    if isinstance(value, decimal.Decimal) and isinstance(other, float):
        return float(value)
    if not isinstance(value, str):
        return value
    text = value.strip()
    if isinstance(other, bool):
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), value)
    if isinstance(other, int | float | decimal.Decimal):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    if isinstance(other, datetime.datetime):
        moment = datetime.datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=other.tzinfo)
    return datetime.date.fromisoformat(text) if isinstance(other, datetime.date) else value
