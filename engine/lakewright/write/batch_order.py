"""Puts rows in the order in which they count as having arrived."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import TableContract
from lakewright.execution.batches import Positions, flat
from lakewright.merge.precedence import comparable, last_rows, unordered_deletes
from lakewright.schema.keys import identities
from lakewright.write.stage import ARRIVAL


def number_keys(rows: pa.Table, contract: TableContract) -> pa.DictionaryArray:
    return pc.dictionary_encode(flat(identities(rows, contract)))


def in_batch_order(rows: pa.Table, contract: TableContract) -> tuple[pa.Table, pa.DictionaryArray]:
    """Return the rows with each key's in order, and their keys' numbers. Mostly they are so already."""
    keys, arrivals = number_keys(rows, contract), rows[ARRIVAL].to_numpy()
    numbers, columns = keys.indices.to_numpy(), contract.conventions.batch_order
    repeated = np.flatnonzero(np.bincount(numbers)[numbers] > 1)
    repeated = repeated[np.argsort(numbers[repeated], kind="stable")]
    if ((np.diff(numbers[repeated]) == 0) & (np.diff(arrivals[repeated]) < 0)).any():
        rows = rows.take(np.argsort(arrivals, kind="stable"))
        keys = number_keys(rows, contract)
    if columns and len(repeated):
        rows = rows.take(_by_ordering(rows, keys, columns))
        keys = number_keys(rows, contract)
    return rows, keys


def _by_ordering(rows: pa.Table, keys: pa.DictionaryArray, columns: tuple[str, ...]) -> Positions:
    """Hudi's payloads that let the latest write win still deduplicate one batch by the ordering field."""
    places, numbers = np.arange(rows.num_rows), keys.indices.to_numpy()
    # A delete with no ordering value keeps its place: after what came before it, and before the rest.
    barriers = last_rows(places[unordered_deletes(rows, columns)], numbers, len(keys.dictionary))
    values = (comparable(flat(rows[name])) for name in reversed(columns))
    return np.lexsort([*values, places >= barriers[numbers]])
