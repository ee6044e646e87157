"""This translates a condition in SQL into an Arrow expression that can prune. DuckDB parses it, and never runs it."""

import operator
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.errors import ConfigError
from lakewright.execution import sql_tree
from lakewright.execution.sql_tree import Node, SqlSyntaxError, column_path, parse

MAX_LENGTH = 2**20
_Comparison = Callable[[Any, Any], pc.Expression]
# Each comparison comes with its mirror, for a value on the left.
_COMPARISONS: dict[str, tuple[_Comparison, _Comparison]] = {
    "COMPARE_EQUAL": (operator.eq, operator.eq),
    "COMPARE_NOTEQUAL": (operator.ne, operator.ne),
    "COMPARE_LESSTHAN": (operator.lt, operator.gt),
    "COMPARE_LESSTHANOREQUALTO": (operator.le, operator.ge),
    "COMPARE_GREATERTHAN": (operator.gt, operator.lt),
    "COMPARE_GREATERTHANOREQUALTO": (operator.ge, operator.le),
}
_LIKES = {"~~": (False, False), "!~~": (True, False), "~~*": (False, True), "!~~*": (True, True)}  # negated, any case
_REMEDY = "Compare columns with values by =, <>, <, >, IN, BETWEEN, LIKE or IS NULL, and join by AND, OR and NOT."
_UNSUPPORTED = f"`where` uses SQL that a read cannot apply. {_REMEDY}"


def parse_where(text: str, schema: pa.Schema) -> pc.Expression:
    if len(text) > MAX_LENGTH:
        raise ConfigError(f"`where` has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Read in several parts.")
    try:
        statements, [bare] = parse(f"SELECT 1 WHERE {text}"), parse("SELECT 1 WHERE true")
        condition = statements[0].get("where_clause")
        if not condition or statements != [bare | {"where_clause": condition}]:
            raise ConfigError(f"`where` must be one condition and nothing more. {_REMEDY}")
        return _Translator(schema).condition(condition)
    except SqlSyntaxError as error:
        raise ConfigError(f"`where` is not SQL: {error}. {_REMEDY}") from None
    except (RecursionError, duckdb.Error) as error:
        raise ConfigError(f"`where` is nested too deeply, or is not text that SQL can hold. {_REMEDY}") from error


class _Translator(NamedTuple):
    schema: pa.Schema

    def condition(self, node: Node) -> pc.Expression:
        kind, children = node["type"], node.get("children", [])
        match kind:
            case "CONJUNCTION_AND" | "CONJUNCTION_OR":
                return reduce(operator.and_ if kind.endswith("AND") else operator.or_, map(self.condition, children))
            case "OPERATOR_NOT":
                return ~self.condition(children[0])
            case "OPERATOR_IS_NULL":
                return self._column(children[0])[0].is_null()
            case "OPERATOR_IS_NOT_NULL":
                return self._column(children[0])[0].is_valid()
            case "COMPARE_BETWEEN":
                above = self._compare(operator.ge, node["input"], node["lower"])
                return above & self._compare(operator.le, node["input"], node["upper"])
            case "COMPARE_IN":
                return self._is_in(children[0], children[1:])
            case "COLUMN_REF":
                return self._column(node)[0]
            case "FUNCTION" if node["function_name"] in _LIKES:
                negated, any_case = _LIKES[node["function_name"]]
                column, pattern = sql_tree.arguments(node)
                escaped = str(_constant(pattern)).replace("\\", "\\\\")
                like = pc.match_like(self._column(column)[0], escaped, ignore_case=any_case)
                return ~like if negated else like
            case _ if kind in _COMPARISONS and column_path(node["left"]):
                return self._compare(_COMPARISONS[kind][0], node["left"], node["right"])
            case _ if kind in _COMPARISONS:
                return self._compare(_COMPARISONS[kind][1], node["right"], node["left"])
        raise ConfigError(_UNSUPPORTED)

    def _compare(self, compare: _Comparison, left: Node, right: Node) -> pc.Expression:
        column, field = self._column(left)
        return compare(column, self._column(right)[0] if column_path(right) else _value(right, field))

    def _is_in(self, left: Node, nodes: list[Node]) -> pc.Expression:
        column, field = self._column(left)
        values = pa.array([value for node in nodes if (value := _value(node, field)).type == field.type], field.type)
        # As in SQL, a null is neither in a list nor out of it.
        unknown = pc.scalar(pa.scalar(None, pa.bool_()))
        return column.isin(values.drop_null()) | (unknown if values.null_count else column.is_null() & unknown)

    def _column(self, node: Node) -> tuple[pc.Expression, pa.Field]:
        if not column_path(node):
            raise ConfigError(_UNSUPPORTED)
        path, field = [], pa.field("", pa.struct(self.schema))
        for name in column_path(node):
            known = {inner.name.lower(): inner for inner in (field.type if types.is_struct(field.type) else ())}
            if name.lower() not in known:
                choices = ", ".join(inner.name for inner in known.values() if not inner.name.startswith("_hoodie_"))
                raise ConfigError(
                    f"`where` names the column {name!r}, which is not one of: {choices}. Put text in 'single quotes'."
                )
            field = known[name.lower()]
            path.append(field.name)
        return pc.field(*path), field


def _constant(node: Node) -> str | None:
    """Return a value as text. The column that it is compared with says what it is."""
    if node["type"] == "OPERATOR_CAST" and node["child"].get("literal", {}).get("kind") == "STRING":  # DATE '...'
        return _constant(node["child"])
    if not sql_tree.is_constant(node):
        raise ConfigError(_UNSUPPORTED)
    return sql_tree.constant_text(node)


def _value(node: Node, field: pa.Field) -> pa.Scalar:
    text, kind = _constant(node), field.type
    if text is None:
        return pa.scalar(None, kind)
    with suppress(ValueError, TypeError, ArithmeticError, pa.ArrowException):
        if types.is_timestamp(kind):
            time = datetime.fromisoformat(text)
            return pa.scalar(time.astimezone(UTC) if time.tzinfo else time, kind)
        if types.is_binary(kind):
            return pa.scalar(bytes.fromhex(text))
        if types.is_integer(kind) or types.is_decimal(kind):
            exact = pa.scalar(Decimal(f"{Decimal(text):f}"))
            with suppress(pa.ArrowInvalid):
                return exact.cast(kind)
            return exact  # such as 1.5 beside integers: it can be compared, though none equals it
        return pa.scalar(text).cast(kind)
    raise ConfigError(f"`where` compares {field.name!r}, which is {kind}, with {text!r}. Give a value of that type.")
