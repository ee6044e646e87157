"""A sync needs this interface from a catalog, and bounds each use of it by a deadline."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeVar

from lakewright.errors import CatalogError

_Item = TypeVar("_Item")

Values = tuple[str, ...]


class Column(NamedTuple):
    name: str
    type: str


@dataclass(frozen=True, slots=True)
class Entry:
    """An entry is one table of a catalog. An update keeps what others put in `stored`, the catalog's own record."""

    name: str
    location: str
    columns: tuple[Column, ...]
    partition_keys: tuple[Column, ...]
    input_format: str
    parameters: Mapping[str, str]
    serde_parameters: Mapping[str, str]
    stored: Any = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Partition:
    values: Values
    location: str
    columns: tuple[Column, ...] = ()  # each partition has a schema of its own
    stored: Any = field(default=None, compare=False, repr=False)


class RaceError(CatalogError):
    """Someone else created or changed the entry since it was read. Read it again."""


class TypesRefusedError(CatalogError):
    """The catalog is set up to refuse this change of columns."""


class Catalog(Protocol):
    """A catalog gives access to one database. A call takes any number of partitions, and sends them in batches.

    Any failure is a `CatalogError`. Adding a partition that is there, or dropping one that is not, is no failure.
    """

    def get_table(self, name: str) -> Entry | None: ...

    def create_table(self, entry: Entry) -> None:
        """Create the table, and its database too if that is missing."""

    def update_table(self, entry: Entry) -> None: ...

    def partitions(self, entry: Entry, among: Sequence[Values] | None = None) -> Iterator[Partition]: ...

    def add_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None: ...

    def update_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None:
        """Give registered partitions their `location`, and the entry's columns."""

    def drop_partitions(self, entry: Entry, partitions: Sequence[Partition]) -> None:
        """Unregister the partitions, and leave their files."""

    def close(self) -> None: ...


def batches(items: Sequence[_Item], size: int) -> Iterator[Sequence[_Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Deadline:
    """With no `limit` the deadline never comes, and only each request is bounded."""

    def __init__(self, limit: timedelta | None) -> None:
        self._end = time.monotonic() + limit.total_seconds() if limit else float("inf")

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def check(self) -> None:
        if self.seconds_left <= 0:
            raise CatalogError(
                "The sync took longer than `catalog.timeout`. What it did stands, and the next goes on from there. "
                "`lakewright sync` has no such limit."
            )
