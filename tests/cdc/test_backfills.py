"""A load may run before, during or after its stream, and a replay keeps its place in time."""

import itertools

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lakewright as lw
from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.source import POSITION
from tests.support.faults import Intercepted, is_data_file, once
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state

COLUMNS = ("id", "seq", "status")


class Joining(lw.MergeRule):
    def merge(self, older, newer):
        joined = pc.binary_join_element_wise(older["status"], newer["status"], "+")
        return newer.set_column(newer.schema.get_field_index("status"), "status", joined)


RULES = {
    "event_time": {},
    "commit_time": {"merge": "commit_time"},
    "partial": {"merge": "partial", "strategies": {"status": "append"}},
    "custom": {"merge": Joining()},
    "buckets": {"buckets": 2, "concurrency": "non_blocking", "type": "merge_on_read", "partition_by": None},
}


def load(table, *orders):
    return table.bulk_insert(batch(*orders), arrived_after="")


def change(table, *orders):
    start = table.checkpoints().get("stream")
    return table.upsert(
        batch(*orders), checkpoint=CheckpointMove("stream", start, f"{start}."), tombstone_all_deletes=True
    )


@pytest.mark.parametrize("type", TABLE_TYPES)
@pytest.mark.parametrize("rule", RULES)
def test_a_load_gives_the_same_table_before_during_and_after_its_stream(tmp_path, rule, type):
    export = [order(id, 5, "loaded") for id in ("tied", "newer", "deleted", "unordered", "revived", "untouched")]
    changes = [
        [order("tied", 5, "changed", "us"), order("deleted", 5, deleted=True), order("revived", 6, deleted=True)],
        [order("newer", 6, "changed"), order("unordered", None, deleted=True), order("revived", 7, "back")],
    ]
    results = []
    for turn in range(3):
        table = create_orders(tmp_path / str(turn), **({"type": type} | RULES[rule]))
        for rows in changes[:turn]:
            change(table, *rows)
        table.maintenance.compact()
        load(table, *export)
        for rows in changes[turn:]:
            change(table, *rows)
        results.append(state(table, (*COLUMNS, "region")))

    status = {"partial": "loadedchanged", "custom": "loaded+changed"}.get(rule, "changed")
    expected = [
        ("newer", 6, status, "eu"),
        ("revived", 7, "back", "eu"),
        ("tied", 5, status, "us"),
        ("untouched", 5, "loaded", "eu"),
    ]
    assert results == [expected] * 3


def test_under_first_wins_a_late_load_changes_and_revives_nothing(tmp_path):
    table = create_orders(tmp_path, merge="first_wins")
    change(table, order("a", 1, "changed"), order("b", 1, deleted=True))
    load(table, order("a", 2, "loaded"), order("b", 2), order("c", 2, "loaded"))
    assert state(table, COLUMNS) == [("a", 1, "changed"), ("c", 2, "loaded")]


def test_a_loaded_row_that_is_newer_than_a_change_wins(tmp_path):
    table = create_orders(tmp_path)
    change(table, order("a", 1, "changed"), order("b", 1, deleted=True))
    load(table, order("a", 2, "loaded"), order("b", 2, "loaded"))
    assert state(table, COLUMNS) == [("a", 2, "loaded"), ("b", 2, "loaded")]


@pytest.mark.parametrize("merge", ["event_time", "commit_time"])
@pytest.mark.parametrize("memory_budget", [1024, None])
def test_a_later_chunk_wins_a_tie_against_an_earlier_one_but_not_against_a_change(tmp_path, merge, memory_budget):
    table = create_orders(tmp_path, merge=merge, memory_budget=memory_budget)
    ids = [f"{number:02}" for number in range(30)]
    load(table, *(order(id, 1, "first") for id in ids[:20]))
    change(table, *(order(id, 1, "changed") for id in ids[:10]))
    table.maintenance.compact()
    done = load(table, *(order(id, 1, "second") for id in ids)).summary

    assert state(table, ("status",)) == [("changed",)] * 10 + [("second",)] * 20
    assert (done.rows_inserted, done.rows_updated, done.rows_ignored) == (10, 10, 10)


def test_a_replay_beats_what_came_before_it_and_yields_to_what_came_after(tmp_path):
    table = create_orders(tmp_path, merge="commit_time")
    then = change(table, *(order(id, 1, "before") for id in "abc")).requested
    change(table, order("b", 1, "after"), order("c", 1, deleted=True))
    for status in ("replayed first", "replayed second"):
        table.upsert(batch(*(order(id, 1, status) for id in "abc")), arrived_after=then)
    assert state(table, ("id", "status")) == [("a", "replayed second"), ("b", "after")]


_ROWS = st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 3), st.booleans()), min_size=1, max_size=3)


@pytest.mark.slow
@given(chunks=st.lists(_ROWS, min_size=1, max_size=2), changes=st.lists(_ROWS, max_size=3), data=st.data())
def test_any_interleaving_reads_as_if_the_load_had_come_first(tmp_path_factory, chunks, changes, data):
    numbers = itertools.count()
    chunks = [(load, [order(id, seq, str(next(numbers))) for id, seq, _ in rows]) for rows in chunks]
    changes = [(change, [order(id, seq, str(next(numbers)), "us", d) for id, seq, d in rows]) for rows in changes]
    merge = data.draw(st.sampled_from(["event_time", "commit_time"]))
    expected = {}
    for row in (row for _, rows in chunks + changes for row in rows):
        if merge == "commit_time" or row["seq"] >= expected.get(row["id"], row)["seq"]:
            expected[row["id"]] = row

    table = create_orders(tmp_path_factory.mktemp("table"), merge=merge)
    for queue in data.draw(st.permutations([chunks] * len(chunks) + [changes] * len(changes))):
        write, rows = queue.pop(0)
        write(table, *rows)

    assert state(table, COLUMNS) == sorted(
        (r["id"], r["seq"], r["status"]) for r in expected.values() if not r["deleted"]
    )


def overtaken_by(table, meanwhile):
    """A handle whose next write is overtaken just as it writes its first file."""
    return lw.Table.open(Intercepted(table.location, once(is_data_file, meanwhile)))


@pytest.mark.parametrize("rule", ["commit_time", "buckets"])
@pytest.mark.parametrize("slow", [load, change])
def test_a_change_wins_a_tie_against_a_load_that_overlaps_it(tmp_path, rule, slow):
    table = create_orders(tmp_path, **RULES[rule])
    fast = change if slow is load else load
    slow(overtaken_by(table, lambda: fast(table, order("a", 1, fast.__name__))), order("a", 1, slow.__name__))
    assert state(table, ("status",)) == [("change",)]


@pytest.mark.parametrize("slow", ["load", "truncate"])
def test_a_truncate_removes_a_load_that_overlaps_it(tmp_path, slow):
    def rows(id, position):
        return pa.table({"id": [id], POSITION: [position]})

    table = lw.Table.create(tmp_path / "t", rows(0, 0).schema, key="id", ordering=POSITION, partition_by="id")
    writes = {
        "load": lambda handle: handle.bulk_insert(rows(1, 0), arrived_after=""),
        "truncate": lambda handle: handle.upsert(rows(2, 110), truncate_below=100),
    }
    first, [other] = writes.pop(slow), writes.values()
    first(overtaken_by(table, lambda: other(table)))
    assert state(table, ("id",)) == [(2,)]
