"""Column names as files spell them: `Order ID`, ` order-id` and `order_id` are one column."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from lakewright.errors import DataError

_Value = TypeVar("_Value")


def tidy(name: str) -> str:
    """The name that a new table gives the column."""
    return "_".join(re.findall(r"\w+", name)) or name


def fold(name: str) -> str:
    return tidy(name).lower()


def by_folded_name(named: Mapping[str, _Value]) -> dict[str, _Value]:
    return {fold(name): value for name, value in named.items()}


def check_distinct(names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if fold(name) in seen:
            raise DataError(f"{seen[fold(name)]!r} and {name!r} name the same column. Rename or remove one.")
        seen[fold(name)] = name
