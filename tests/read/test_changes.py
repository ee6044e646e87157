"""Incremental and CDC reads."""

from collections import Counter

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.faults import Intercepted
from tests.support.tables import TABLE_TYPES, batch, create_orders, order

pytestmark = pytest.mark.parametrize("type", TABLE_TYPES)


def changed(table, **span):
    return sorted((row["id"], row["seq"]) for row in table.changes(**span).to_arrow().to_pylist())


def events(table, **span):
    def image(row):
        return row and (row["id"], row["seq"])

    return [
        (row["op"], image(row["before"]), image(row["after"]))
        for row in table.changes(cdc=True, **span).to_arrow().to_pylist()
    ]


def test_a_late_row_that_lost_is_no_change(tmp_path, type):
    table = create_orders(tmp_path, type)
    first = table.upsert(batch(order("1", 30)))
    table.upsert(batch(order("1", 20), order("2", 1)))
    assert changed(table, since=first.completed) == [("2", 1)]
    assert events(table, since=first.completed) == [("i", None, ("2", 1))]


def test_the_start_is_exclusive_and_the_end_inclusive(tmp_path, type):
    table = create_orders(tmp_path, type)
    first, second, third = (table.upsert(batch(order("a", seq), order(f"new{seq}", seq))) for seq in (1, 2, 3))
    assert changed(table, since="earliest", until=first.completed) == [("a", 1), ("new1", 1)]
    assert changed(table, since=first.completed, until=second.completed) == [("a", 2), ("new2", 2)]
    assert changed(table, since=second.requested) == [("a", 3), ("new2", 2), ("new3", 3)]
    assert changed(table, since=third.completed) == []


def test_each_read_hands_on_where_the_next_begins(tmp_path, type):
    table, since = create_orders(tmp_path, type), "earliest"
    for rows in ([], [order("a", 1)], [], [order("b", 1)]):
        if rows:
            table.upsert(batch(*rows))
        changes = table.changes(since=since)
        assert changes.to_arrow().to_pylist() == rows
        since = changes.until


def test_compaction_makes_no_row_look_changed(tmp_path, type):
    table = create_orders(tmp_path, type)
    first = table.upsert(batch(order("a", 1), order("b", 1)))
    second = table.upsert(batch(order("a", 2)))
    table.maintenance.compact()
    assert changed(table, since=second.completed) == events(table, since=second.completed) == []
    table.maintenance.clean(retain_commits=1)
    assert changed(table, since=first.completed) == [("a", 2)]


def test_cdc_gives_each_change_in_order_and_a_move_as_a_delete_then_an_insert(tmp_path, type):
    table = create_orders(tmp_path, type)
    table.bulk_insert(batch(order("a", 1, region="us")))
    table.upsert(batch(order("a", 1, region="us")))
    table.maintenance.compact()
    table.upsert(batch(order("a", 2, region="eu")))
    table.delete(pa.table({"id": ["a", "never seen"]}))
    table.upsert(batch(order("a", 1)))
    revival = table.upsert(batch(order("a", 3)))
    assert events(table, since="earliest") == [
        ("i", None, ("a", 1)),
        ("u", ("a", 1), ("a", 1)),
        ("d", ("a", 1), None),
        ("i", None, ("a", 2)),
        ("d", ("a", 2), None),
        ("i", None, ("a", 3)),
    ]
    assert table.changes("earliest", cdc=True).to_arrow()["instant"][-1].as_py() == revival.requested


def test_changes_whose_files_were_cleaned_are_an_error_that_names_the_earliest_readable_instant(tmp_path, type):
    table, commits = create_orders(tmp_path, type), []
    for seq in range(5):
        commits.append(table.upsert(batch(order("a", seq))))
        table.maintenance.compact()
    earliest = table.maintenance.clean(retain_commits=1).earliest_retained
    for span in ({"until": commits[2].completed}, {"cdc": True}):
        with pytest.raises(lw.TimeRangeError, match=f"earliest time that can be read is {earliest}"):
            table.changes(since=commits[1].completed, **span)


def test_a_span_that_makes_no_sense_is_refused(tmp_path, type):
    table = create_orders(tmp_path, type)
    with pytest.raises(lw.ConfigError, match="Give `since`"):
        table.changes(since=None)
    with pytest.raises(lw.ConfigError, match="is before"):
        table.changes(since="2026-03-02", until="2026-03-01")


def test_cdc_reads_each_log_a_bounded_number_of_times(tmp_path, type):
    table, reads = create_orders(tmp_path, type), Counter()
    for seq in range(12):
        table.upsert(batch(order("a", seq)))
    watched = lw.Table.open(
        Intercepted(table.location, lambda method, path: reads.update([path] if ".log." in path else []))
    )
    assert events(watched, since="earliest")[1:] == [("u", ("a", seq), ("a", seq + 1)) for seq in range(11)]
    assert max(reads.values(), default=0) <= 4


def test_changes_that_outgrow_the_memory_budget_come_in_small_batches(tmp_path, type):
    table, keys = create_orders(tmp_path, type), range(120)
    first = table.upsert(batch(*(order(f"k{n}", 1, "a" * 2000) for n in keys)))
    table.upsert(batch(*(order(f"k{n}", 2, "b" * 2000, deleted=n < 20) for n in range(130))))

    small = lw.Table.open(table.location, memory_budget=2**18)
    found = events(small, since=first.completed)
    assert sorted(found) == sorted(events(table, since=first.completed))
    assert [op for op, _, _ in found[:20]] == ["d"] * 20
    assert Counter(op for op, _, _ in found) == {"d": 20, "u": 100, "i": 10}
    assert max(rows.nbytes for rows in small.changes(first.completed, cdc=True).to_reader()) < 2**17
