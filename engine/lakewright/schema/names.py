"""This module matches column names however files spell them: `Order ID`, ` order-id` and `order_id` are one column."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from lakewright.config.column_names import clean_name, spelling
from lakewright.errors import DataError

_Value = TypeVar("_Value")


def fold(name: str) -> str:
    return clean_name(name).lower()


def by_folded_name(named: Mapping[str, _Value]) -> dict[str, _Value]:
    return {fold(name): value for name, value in named.items()}


def check_distinct(names: Iterable[str]) -> None:
    """Refuse two names of one column. They are given by place: in a file that lacks its header, they are values."""
    seen: dict[str, tuple[int, str]] = {}
    for place, name in enumerate(names, start=1):
        first_place, first = seen.setdefault(spelling(name), (place, name))
        if first_place != place:
            raise DataError(
                f"fields {first_place} and {place} name the same column. Rename or remove one.",
                values=f"{first!r} and {name!r}",
            )
