"""What other readers are shown: a table after each kind of write and service, and one whose column was widened."""

from contextlib import suppress

import pyarrow as pa

import lakewright as lw
from tests.support.tables import batch, order

VERSIONS = [6, 8, 9]
COLUMNS = ("id", "seq", "status", "region")
FINAL_ROWS = [("a", 10, "shipped", "eu"), ("b", 20, "open", "eu"), ("c", 9, "open", "eu"), ("n", 1, "open", None)]


def life(table):
    """Of a table from `create_orders`. Takes one step at a time, and yields its name."""
    maintenance = table.maintenance
    elsewhere = order("c", 5, region="us"), order("n", 1, region=None), order("s", 1, region="north/east")
    table.bulk_insert(batch(order("a", 5), order("b", 5), *elsewhere))
    yield "load"
    table.upsert(batch(order("a", 7, "paid"), order("b", 3, "late"), order("d", 1)))
    yield "upsert"
    table.upsert(batch(order("d", 2, deleted=True), order("c", 9)))
    table.delete(pa.table({"id": ["b"]}))
    yield "deletes and a move"
    table.upsert(batch(order("b", 20)))
    with suppress(lw.UnsupportedTableError):
        maintenance.compact_logs()
    yield "revival and log compaction"
    maintenance.compact(step="schedule")
    table.upsert(batch(order("a", 8, "packed")))
    yield "upsert during a compaction"
    maintenance.compact()
    yield "compaction"
    maintenance.cluster(sort_by="seq")
    table.upsert(batch(order("a", 9, "sent")))
    yield "clustering"
    table.insert_overwrite(batch(order("z", 1, region="north/east")))
    yield "overwrite"
    table.delete_partitions(["region=north%2Feast"])
    yield "dropped partition"
    maintenance.clean(retain_commits=1)
    table.upsert(batch(order("a", 10, "shipped")))
    maintenance.archive(keep_commits=1)
    yield "cleaning and archival"


def widening(location, **settings):
    """`qty` goes from int to long by a write to one of two partitions. Yields the table after each step."""

    def rows(regions, seq, quantities):
        return pa.table({"id": regions, "seq": [seq] * len(regions), "region": regions, "qty": quantities})

    narrow = rows(["p", "q"], 1, pa.array([1, 2], pa.int32()))
    table = lw.Table.create(location, narrow.schema, key="id", ordering="seq", partition_by="region", **settings)
    table.upsert(narrow)
    table.upsert(rows(["p"], 2, [5_000_000_000]))
    yield table
    table.maintenance.compact()
    yield table
    table.maintenance.cluster(sort_by="qty")
    yield table
