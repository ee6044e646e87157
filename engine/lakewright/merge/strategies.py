"""Under `partial`, a strategy says how one column of a key's versions becomes one value. Nulls take no part."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.config.table import Strategy
from lakewright.errors import DataError
from lakewright.execution.batches import Positions, as_mask, flat
from lakewright.merge.precedence import comparable, first_rows, last_rows


def apply_strategy(values: pa.Array, keys: Positions, key_count: int, strategy: Strategy, name: str) -> pa.Array:
    """Return one value for each key. `values` are sorted by key, and within a key from oldest to newest."""
    given = np.flatnonzero(as_mask(values.is_valid()))
    counts = np.bincount(keys[given], minlength=key_count)
    if strategy in ("increment", "append", "union"):
        if strategy == "increment":
            combined = _sums(values, keys, name)
        else:
            combined = _concatenate(values.take(given), counts, distinct=strategy == "union")
        return pc.if_else(counts > 0, combined, pa.scalar(None, values.type))
    if strategy in ("max", "min"):
        ranks = comparable(values)[given]
        ranks = ranks if strategy == "max" else ~ranks
        if types.is_floating(values.type):  # NaN gives way to any number
            ranks = np.where(as_mask(pc.is_nan(values.take(given))), np.iinfo(np.int64).min, ranks)
        best = np.full(key_count, np.iinfo(np.int64).min)
        np.maximum.at(best, keys[given], ranks)
        given = given[ranks == best[keys[given]]]
    rows = (first_rows if strategy == "ignore" else last_rows)(given, keys, key_count)
    return values.take(pa.array(rows, mask=counts == 0))


def _sums(values: pa.Array, keys: Positions, name: str) -> pa.Array:
    kind = values.type
    # Arrow's sums wrap round silently, so they are taken in a type that cannot.
    wide = kind if types.is_floating(kind) else pa.decimal256(60, kind.scale if types.is_decimal(kind) else 0)
    table = pa.table({"key": keys, "value": values.cast(wide)})
    sums = table.group_by("key", use_threads=False).aggregate([("value", "sum")]).sort_by("key")
    try:
        totals = flat(sums["value_sum"]).cast(kind)
        if types.is_floating(kind):
            overflowed = ~as_mask(pc.is_finite(totals).fill_null(True))
            overflowed[keys[~as_mask(pc.is_finite(values).fill_null(True))]] = False
            if overflowed.any():
                raise pa.ArrowInvalid("finite numbers have an infinite sum")
        return totals
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {name!r} would be incremented past what {kind} holds. Nothing was written: "
            "widen the column, or correct the rows."
        ) from error


def _concatenate(values: pa.Array, counts: Positions, distinct: bool) -> pa.Array:
    """`counts` says how many of the lists or texts belong to each key."""
    bounds = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    if types.is_string(values.type):
        return pc.binary_join(pa.ListArray.from_arrays(bounds, values), "")
    elements = values.flatten()
    owners = np.repeat(np.repeat(np.arange(len(counts)), counts), pc.list_value_length(values).to_numpy())
    if distinct:
        codes = pc.dictionary_encode(elements, null_encoding="encode").indices.to_numpy()
        kept = np.zeros(len(elements), np.bool_)
        kept[np.unique(owners * len(elements) + codes, return_index=True)[1]] = True
        elements, owners = elements.filter(kept), owners[kept]
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=len(counts)))]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, elements, values.type)
