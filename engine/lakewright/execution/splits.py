"""A split is a part of a write's input that any process can read: this one, or a cluster's worker."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import lru_cache
from typing import Protocol, TypeVar

import pyarrow as pa

from lakewright.text import get_logger

_Item = TypeVar("_Item")
_Result_co = TypeVar("_Result_co", covariant=True)

_log = get_logger(__name__)


class OutOfReachError(Exception):
    """A worker cannot read the input, as when it lies on this machine's own disk. This process reads it instead."""


class Split(Protocol[_Result_co]):
    """A split must pickle, and may be read more than once."""

    @property
    def nbytes(self) -> int:
        """This is the size of its input, or zero if only this process can read it."""

    def check_reach(self) -> None:
        """Raise `OutOfReachError` unless this machine has the same input. Only a worker asks."""

    def read(self) -> Generator[pa.Table, None, _Result_co]:
        """Yield the rows, and return whatever else the caller wants to know of them."""


def pack(items: Iterable[_Item], size_of: Callable[[_Item], int], least_bytes: int) -> Iterator[list[_Item]]:
    """Group neighbours, so that a small item does not cost a task of its own."""
    group: list[_Item] = []
    nbytes = 0
    for item in items:
        group.append(item)
        if (nbytes := nbytes + size_of(item)) >= least_bytes:
            yield group
            group, nbytes = [], 0
    if group:
        yield group


@lru_cache(4096)
def warn_out_of_reach(location: str, reason: str) -> None:
    """Warn once for each table and reason, and not for every batch."""
    _log.warning("The input for %s is read by this process, and not by the cluster: %s.", location, reason)
