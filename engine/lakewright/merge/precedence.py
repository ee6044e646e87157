"""A precedence picks the winning version of a key, which is all that Hudi's readers know of merging.

Batch de-duplication, reads, copy-on-write and compaction all ask the same one. Rules that go further are
applied by the writer, which stores whole rows that win here.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from lakewright.config.table import TableContract
from lakewright.execution.batches import Mask, Positions, as_mask, flat
from lakewright.schema.keys import identities
from lakewright.schema.meta import DELETED

_LOWEST = -(2**63)


@dataclass(frozen=True)
class Precedence:
    """The highest value in the `ordering` columns wins, and of equals, or with no such columns, the last to arrive.

    A null is the lowest value. As in Hudi, a delete with no ordering value beats all that came before it.
    """

    ordering: tuple[str, ...]

    @property
    def ordering_of_deletes(self) -> tuple[str, ...]:
        """A delete block records the values of these columns."""
        return self.ordering

    def ranks(self, values: pa.ChunkedArray) -> NDArray[Any]:
        """Return integers that order as an ordering column's values do."""
        return comparable(flat(values))

    def winners(self, versions: pa.Table, keys: Positions, key_count: int) -> Positions:
        """Return for each key the row of its winning version, or -1 if it has none.

        `versions` is in order of arrival, and has the `ordering` columns and `DELETED`.
        `keys` numbers each row's key, from 0 to below `key_count`.
        """
        rows = np.arange(len(keys))
        if (unordered := unordered_deletes(versions, self.ordering)).any():
            rows = rows[rows >= last_rows(rows[unordered], keys, key_count)[keys]]
        for name in self.ordering:
            values, their_keys = self.ranks(versions[name])[rows], keys[rows]
            highest = np.full(key_count, _LOWEST)
            np.maximum.at(highest, their_keys, values)
            rows = rows[values == highest[their_keys]]
        return last_rows(rows, keys, key_count)

    def beats(self, later: pa.Table, earlier: pa.Table) -> Mask:
        """Tell whether each row of `later` wins over the row of `earlier` beside it."""
        pairs = pa.concat_tables(side.select([*self.ordering, DELETED]) for side in (earlier, later))
        return self.winners(pairs, np.tile(np.arange(len(later)), 2), len(later)) >= len(later)

    def leaders(self, versions: pa.Table, keys: Positions) -> Mask:
        """Tell which versions were winning when they arrived."""
        if not self.ordering:
            return np.ones(len(keys), np.bool_)
        rank = np.zeros(len(keys), np.int64)
        for name in self.ordering:
            _, own = np.unique(self.ranks(versions[name]), return_inverse=True)
            _, rank = np.unique(rank * len(keys) + own, return_inverse=True)
        by_key = np.argsort(keys, kind="stable")
        # Each key, and each delete with no ordering value, starts a run that ranks above all before it.
        starts = (np.diff(keys[by_key], prepend=-1) != 0) | unordered_deletes(versions, self.ordering)[by_key]
        height = np.cumsum(starts) * len(keys) + rank[by_key]
        leading = np.empty(len(keys), np.bool_)
        leading[by_key] = height == np.maximum.accumulate(height)
        return leading


class _BinlogPrecedence(Precedence):
    """Before version 9, MySQL's position is one text, `FILE.OFFSET`, whose parts compare as numbers."""

    ordering_of_deletes = ()

    def ranks(self, values: pa.ChunkedArray) -> NDArray[Any]:
        parts = pc.extract_regex(flat(values), r"^(?P<file>\d+)\.(?P<offset>\d+)$").flatten()
        return comparable(pc.binary_join_element_wise(*(pc.utf8_lpad(part, 20, "0") for part in parts), ""))


def precedence_of(ordering: tuple[str, ...], by_binlog: bool = False) -> Precedence:
    return _BinlogPrecedence(ordering) if by_binlog else Precedence(ordering)


def precedence_under(contract: TableContract) -> Precedence:
    return precedence_of(contract.compared, contract.conventions.by_binlog)


def number_keys(contract: TableContract, *tables: pa.Table) -> pa.DictionaryArray:
    """Number the keys of these tables' rows, from zero and in the order in which they first occur."""
    chunks = [chunk for rows in tables for chunk in identities(rows, contract).chunks]
    return pc.dictionary_encode(flat(pa.chunked_array(chunks, pa.string())))


def latest_of_each_key(rows: pa.Table, contract: TableContract) -> pa.Table:
    keys = number_keys(contract, rows)
    return rows.take(last_rows(np.arange(rows.num_rows), keys.indices.to_numpy(), len(keys.dictionary)))


def first_rows(rows: Positions, keys: Positions, key_count: int) -> Positions:
    """Return for each key the first of `rows` that has it, or the number of all rows."""
    first = np.full(key_count, len(keys))
    np.minimum.at(first, keys[rows], rows)
    return first


def last_rows(rows: Positions, keys: Positions, key_count: int) -> Positions:
    """Return for each key the last of `rows` that has it, or -1."""
    last = np.full(key_count, -1)
    np.maximum.at(last, keys[rows], rows)
    return last


def unordered_deletes(versions: pa.Table, ordering: tuple[str, ...]) -> Mask:
    """Tell which versions are deletes with no ordering value."""
    if not ordering or not versions[ordering[0]].null_count:
        return np.zeros(versions.num_rows, np.bool_)
    return as_mask(pc.and_(versions[DELETED], versions[ordering[0]].is_null()))


def comparable(values: pa.Array) -> NDArray[Any]:
    """Return integers that order as the values do."""
    if types.is_signed_integer(values.type) or types.is_timestamp(values.type):
        numbers = values.cast(pa.int64())
        if not values.null_count:
            return np.asarray(numbers)
        if pc.min(numbers).as_py() != _LOWEST:
            return np.asarray(numbers.fill_null(_LOWEST))
    if types.is_boolean(values.type):
        values = values.cast(pa.int8())
    ranks = pc.rank(values, sort_keys="ascending", tiebreaker="dense").cast(pa.int64())
    return np.asarray(pc.if_else(values.is_null(), 0, ranks))
