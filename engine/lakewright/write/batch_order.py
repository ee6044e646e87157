"""The order in which a batch's rows count as having arrived."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.table import TableContract
from lakewright.execution.batches import flat
from lakewright.merge.precedence import comparable, last_rows, unordered_deletes
from lakewright.schema.keys import identities
from lakewright.write.stage import ARRIVAL


def in_batch_order(rows: pa.Table, contract: TableContract) -> pa.Table:
    """Hudi's payloads that let the latest write win still settle one batch by the ordering field."""
    if (np.diff(arrivals := rows[ARRIVAL].to_numpy()) < 0).any():
        rows = pc.take(rows, np.argsort(arrivals, kind="stable"), boundscheck=False)
    if not (columns := contract.conventions.batch_order) or not rows.num_rows:
        return rows
    keys, places = pc.dictionary_encode(flat(identities(rows, contract))), np.arange(rows.num_rows)
    numbers = keys.indices.to_numpy()
    # A delete with no ordering value keeps its place: after what came before it, and before the rest.
    barriers = last_rows(places[unordered_deletes(rows, columns)], numbers, len(keys.dictionary))
    values = (comparable(flat(rows[name])) for name in reversed(columns))
    return rows.take(np.lexsort([*values, places >= barriers[numbers]]))
