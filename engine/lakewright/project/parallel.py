"""Several of a project's tables can be looked at at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")

_TABLES_AT_ONCE = 8


def map_tables(function: Callable[[str], _Result], tables: Iterable[str]) -> dict[str, _Result | Exception]:
    """Call a function with each table's name. One table's error becomes its result, and spares the others."""

    def call(table: str) -> tuple[str, _Result | Exception]:
        try:
            return table, function(table)
        except Exception as error:
            return table, error

    with ThreadPoolExecutor(_TABLES_AT_ONCE) as pool:
        return dict(pool.map(call, tables))
