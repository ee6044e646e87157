"""Short histories of one key, with the right result after every step."""

from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state

ARRIVALS = [(10, "created"), (30, "paid"), (20, "pending"), (40, "shipped"), (50, "delivered"), (45, "in_transit")]


def count_files(table):
    partition = Path(table.location, "region=eu")
    return len(list(partition.glob("*.parquet"))), len(list(partition.glob(".*.log.*")))


@pytest.mark.parametrize(
    ("merge", "snapshots"), [("event_time", [10, 30, 30, 40, 50, 50]), ("commit_time", [10, 30, 20, 40, 50, 45])]
)
def test_late_updates(tmp_path, merge, snapshots):
    table = create_orders(tmp_path, merge=merge)
    for number, (seq, status) in enumerate(ARRIVALS):
        (table.upsert if number else table.bulk_insert)(batch(order("A", seq, status)))
        assert state(table, ["seq", "status"]) == [(snapshots[number], dict(ARRIVALS)[snapshots[number]])]
        assert state(table, view="read_optimized") == [("A", 10)]
    assert count_files(table) == (1, 5)

    table.maintenance.compact()
    assert state(table) == state(table, view="read_optimized") == [("A", snapshots[-1])]
    assert count_files(table) == (2, 5)

    table.maintenance.clean(retain_commits=1)
    assert state(table) == [("A", snapshots[-1])]
    assert count_files(table) == (1, 0)


@pytest.mark.parametrize("between_steps", ["nothing", "exact retry", "compaction and cleaning"])
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_delete_and_revival(tmp_path, type, between_steps):
    table = create_orders(tmp_path, type)
    steps = [(10, "open", "open"), (12, "paid", "paid"), (11, "open", "paid"), (13, None, None), (14, "paid", "paid")]
    for seq, status, visible in steps:
        rows = batch(order("O-7", seq, status, deleted=status is None))
        table.upsert(rows)
        if between_steps == "exact retry":
            table.upsert(rows)
        elif between_steps != "nothing":
            table.maintenance.compact()
            table.maintenance.clean(retain_commits=1)
        table = lw.Table.open(table.location)
        assert state(table, ["status"]) == ([(visible,)] if visible else [])


@pytest.mark.parametrize("write", ["upsert", "bulk_insert"])
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_late_row_does_not_revive_a_key_whose_delete_was_compacted_and_cleaned(tmp_path, type, write):
    table = create_orders(tmp_path, type)
    table.upsert(batch(order("a", 10)))
    table.delete(pa.table({"id": ["a", "never seen"], "seq": [30, 30]}))
    table.maintenance.compact()
    table.maintenance.clean(retain_commits=1)

    commit = getattr(lw.Table.open(table.location), write)(batch(order("a", 20), order("never seen", 20)))

    assert state(table) == []
    assert commit.summary.rows_ignored == 2


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_delete_with_no_ordering_value_takes_that_of_the_row_it_removes(tmp_path, type):
    table = create_orders(tmp_path, type)
    table.upsert(batch(order("a", 10)))
    table.delete(pa.table({"id": ["a"]}))
    table.upsert(batch(order("a", 9)))
    assert state(table) == []
    table.upsert(batch(order("a", 10)))
    assert state(table) == [("a", 10)]


@pytest.mark.parametrize("kind", [pa.int32(), pa.int64(), pa.string(), pa.timestamp("us", "UTC")], ids=str)
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_zero_is_an_ordinary_ordering_value(tmp_path, type, kind):
    def at(ts):
        return pa.table({"id": [1], "ts": pa.array([ts]).cast(kind)})

    table = lw.Table.create(tmp_path / "t", at(5).schema, key="id", ordering="ts", type=type)
    table.upsert(at(5))
    table.upsert(at(0))
    table.delete(at(0))
    assert table.scan().to_arrow().equals(at(5))
    table.delete(pa.table({"id": [1]}))
    assert table.scan().count() == 0


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_row_moves_with_its_partition_value_and_a_late_row_does_not_move_it_back(tmp_path, type):
    table = create_orders(tmp_path, type)
    table.upsert(batch(order("a", 1, region="eu")))
    table.upsert(batch(order("a", 3, region="us")))
    table.upsert(batch(order("a", 2, region="eu")))
    assert state(table, ["seq", "region"]) == [(3, "us")]


def test_a_key_that_a_base_file_still_holds_returns_to_that_file_group(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    table.upsert(batch(order("a", 2, deleted=True)))
    table.upsert(batch(order("a", 3)))
    (file_slice,) = table.file_slices()
    assert len(file_slice.logs) == 2
    assert state(table) == [("a", 3)]
