"""Rows that outgrow memory are sorted in ranges: a sample gives the bounds, and each range is sorted by itself.

To sort by several columns alike, a space-filling curve gives near points mostly near numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakewright.config.table import SortOrder
from lakewright.errors import ConfigError
from lakewright.execution.batches import Positions, resized
from lakewright.execution.shards import gather
from lakewright.execution.spill import Piece, SpillStore, load_all

_CURVE, _RANDOM = "lakewright.curve", "lakewright.random"
_MOST_CURVE_COLUMNS = 8
_MOST_BITS = 14
_SAMPLE_ROWS = 2**_MOST_BITS
_MOST_RANGES = 1024
Numbers = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Sorting:
    columns: tuple[str, ...]
    order: SortOrder

    def __str__(self) -> str:
        return f"{self.order if self.is_curve else 'linear'}({','.join(self.columns)})" if self.columns else ""

    @property
    def is_curve(self) -> bool:
        return self.order != "linear" and len(self.columns) > 1

    def check(self, schema: pa.Schema) -> None:
        if problems := list(self.problems(schema)):
            raise ConfigError(*problems)

    def problems(self, schema: pa.Schema) -> Iterator[str]:
        sortable = [field.name for field in schema if not pa.types.is_nested(field.type)]
        for name in (name for name in self.columns if name not in sortable):
            fault = "holds lists, maps or structs, which have no order" if name in schema.names else "is not a column"
            yield f"sort_by: {name!r} {fault}. Choose from: {', '.join(sortable)}."
        if self.is_curve and len(self.columns) > _MOST_CURVE_COLUMNS:
            yield f"The order {self.order!r} takes up to {_MOST_CURVE_COLUMNS} columns. Name fewer."


class Sorter:
    """A sorter sorts one stream of rows. `keys` must be those same rows, with the sort columns alone."""

    def __init__(self, sorting: Sorting, keys: Iterable[pa.Table], memory_budget: int) -> None:
        self._sorting, self._budget = sorting, memory_budget
        self._random = np.random.default_rng(0)
        self._sample, self._count = self._take_sample(keys)
        self._by = [_CURVE] if sorting.is_curve else list(sorting.columns)

    def sorted(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        if self._sample is None:
            return
        limit = self._budget // 4
        with SpillStore(limit) as spill:
            bounds, splits = None, []
            for rows in map(self._with_curve, resized(tables, limit)):
                if bounds is None:
                    bounds = self._range_bounds(self._sample, rows.nbytes / rows.num_rows * self._count / limit)
                keys = self._with_random(rows.select(self._by))
                splits.append(spill.put_split(rows, _count_bounds_below(keys, bounds)))
            ranges = gather(splits)
            for pieces in _merge_ranges((ranges[number] for number in sorted(ranges)), limit):
                yield load_all(pieces).combine_chunks().sort_by([(name, "ascending") for name in self._by])

    def _take_sample(self, keys: Iterable[pa.Table]) -> tuple[pa.Table | None, int]:
        """Return the rows that draw the lowest random numbers, and the count of all rows."""
        sample, count, highest = None, 0, 1.0
        for rows in keys:
            count += rows.num_rows
            rows = self._with_random(rows.select(self._sorting.columns))
            rows = rows.filter(pc.less(rows[_RANDOM], highest))
            sample = pa.concat_tables([rows] if sample is None else [sample, rows]).sort_by(_RANDOM)[:_SAMPLE_ROWS]
            if sample.num_rows == _SAMPLE_ROWS:
                highest = sample[_RANDOM][-1].as_py()
        return sample and sample.drop_columns([_RANDOM]), count

    def _with_random(self, rows: pa.Table) -> pa.Table:
        return rows.append_column(_RANDOM, pa.array(self._random.random(rows.num_rows)))

    def _range_bounds(self, sample: pa.Table, loads: float) -> pa.Table:
        """Random numbers break ties, so that one very common value splits over several ranges."""
        keys = self._with_random(self._with_curve(sample).select(self._by))
        keys = keys.sort_by([(name, "ascending") for name in keys.column_names])
        ranges = 1 if loads <= 1 else min(int(4 * loads), _MOST_RANGES)
        return keys.take(np.arange(1, ranges) * keys.num_rows // ranges)

    def _with_curve(self, rows: pa.Table) -> pa.Table:
        """A value's rank in the sample is its coordinate, so that every column has the same say, whatever its type."""
        if not self._sorting.is_curve or self._sample is None:
            return rows
        columns = self._sorting.columns
        bits, steps = min(_MOST_BITS, 62 // len(columns)), self._sample.num_rows + 1
        ranks = (_count_bounds_below(rows.select([name]), self._sample.select([name])) for name in columns)
        curve = hilbert_order if self._sorting.order == "hilbert" else z_order
        return rows.append_column(_CURVE, pa.array(curve([(r.astype(np.int64) << bits) // steps for r in ranks], bits)))


def _count_bounds_below(keys: pa.Table, bounds: pa.Table) -> Positions:
    """Count, for each row, how many bounds sort strictly before it."""
    if not bounds.num_rows:
        return np.zeros(keys.num_rows, np.int64)
    both = pa.concat_tables([keys, bounds]).combine_chunks()
    order = pc.sort_indices(both, [(name, "ascending") for name in keys.column_names]).to_numpy()
    counts = np.empty(both.num_rows, np.int64)
    counts[order] = np.cumsum(order >= keys.num_rows)
    return counts[: keys.num_rows]


def _merge_ranges(ranges: Iterable[Sequence[Piece]], nbytes: int) -> Iterator[list[Piece]]:
    """Join neighbouring ranges, up to `nbytes`."""
    held: list[Piece] = []
    for pieces in ranges:
        if held and sum(piece.nbytes for piece in (*held, *pieces)) > nbytes:
            yield held
            held = []
        held += pieces
    if held:
        yield held


def z_order(axes: Sequence[Numbers], bits: int) -> Numbers:
    """Interleave the axes' bits, highest first. Each value is below `2**bits`, and all bits together fit in 63."""
    values = np.arange(2**bits, dtype=np.int64)
    spread = sum(((values >> bit) & 1) << (bit * len(axes)) for bit in range(bits))
    position = np.zeros(len(axes[0]), np.int64)
    for axis in axes:
        position = (position << 1) | np.take(spread, axis)
    return position


def hilbert_order(axes: Sequence[Numbers], bits: int) -> Numbers:
    """Unlike Z order, this curve never jumps. The method is J. Skilling's: "Programming the Hilbert curve", 2004."""
    turned = [axis.astype(np.int32) for axis in axes]
    first = turned[0]
    for level in range(bits - 1, 0, -1):
        below = (1 << level) - 1
        for axis in turned:
            # In the upper half of an axis the curve is mirrored; in the lower, that axis changes place with the first.
            upper = -((axis >> level) & 1)
            exchanged = (first ^ axis) & below & ~upper
            first ^= exchanged | (below & upper)
            axis ^= exchanged
    gray = z_order([axis.astype(np.int64) for axis in turned], bits)
    for shift in (1, 2, 4, 8, 16, 32):
        gray ^= gray >> shift
    return gray
