from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from tests.support.tables import TABLE_TYPES, SteppingClock, batch, create_orders, order, state


def tombstone_rows(table):
    return [pq.read_metadata(path).num_rows for path in Path(table.location, ".hoodie/lakewright/tombstones").iterdir()]


@pytest.mark.slow
def test_tombstone_files_follow_the_deleted_keys_and_not_the_commits(tmp_path):
    table = create_orders(tmp_path, "copy_on_write")
    for seq in range(1, 41):
        table.delete(pa.table({"id": ["again", f"k{seq % 20}"], "seq": [seq, seq]}))
    table.maintenance.clean(retain_commits=1)
    assert len(tombstone_rows(table)) <= 4
    assert sum(tombstone_rows(table)) < 2 * 21

    table.upsert(batch(order("again", 39), *(order(f"k{n}", 20) for n in range(20)), order("k1", 21)))
    assert state(table) == [("k1", 21)]


@pytest.mark.parametrize("buckets", [None, 1])
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_tombstone_expires_only_if_asked_to(tmp_path, type, buckets):
    clock = SteppingClock()
    table = create_orders(tmp_path, type, buckets=buckets, clock=clock)
    table.upsert(batch(order("a", 10)))
    table.upsert(batch(order("a", 30, deleted=True)))
    clock.advance(days=400)
    table.upsert(batch(order("a", 20)))
    lw.Table.open(table.location, tombstone_ttl="401d", clock=clock).upsert(batch(order("a", 20)))
    assert state(table) == []

    forgetful = lw.Table.open(table.location, tombstone_ttl="399d", clock=clock)
    inserted = forgetful.upsert(batch(order("a", 20))).summary.rows_inserted
    # A bucket's log keeps its delete until compaction, and the count must say so.
    assert inserted == len(state(table)) == (0 if buckets and type == "merge_on_read" else 1)
    table.maintenance.compact()
    forgetful.upsert(batch(order("a", 20)))
    assert state(table) == [("a", 20)]
