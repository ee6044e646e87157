"""`partial`, `first_wins`, a user's own rule, and what becomes of losers."""

from datetime import timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.model import KeepsHighest
from tests.support.tables import TABLE_TYPES, SteppingClock, batch, create_orders, files_in, order, state

both_types = pytest.mark.parametrize("type", TABLE_TYPES)


@both_types
@pytest.mark.parametrize("between_steps", ["nothing", "exact retry", "compaction"])
def test_partial_keeps_stored_values_and_a_revived_row_inherits_nothing(tmp_path, type, between_steps):
    table = create_orders(tmp_path, type, merge="partial")
    steps = [
        (order("O-7", 10, "open"), [(10, "open", "eu")]),
        (order("O-7", 12, "paid", region=None), [(12, "paid", "eu")]),
        (order("O-7", 11, "open"), [(12, "paid", "eu")]),
        (order("O-7", 12, None, region="us"), [(12, "paid", "us")]),
        (order("O-7", 13, deleted=True), []),
        (order("O-7", 14, None), [(14, None, "eu")]),
    ]
    for row, visible in steps:
        for _ in range(2 if between_steps == "exact retry" else 1):
            table.upsert(batch(row))
        if between_steps == "compaction":
            table.maintenance.compact()
        table = lw.Table.open(table.location)
        assert state(table, ["seq", "status", "region"]) == visible


STRATEGIES = [
    ("overwrite", pa.array(["a", None, "b", None]), "b"),
    ("ignore", pa.array([None, "a", "b", None]), "a"),
    ("increment", pa.array([1, None, 2, -7], pa.int32()), -4),
    ("increment", pa.array([None, Decimal("0.10"), Decimal("0.20"), None]), Decimal("0.30")),
    ("increment", pa.array([0.5, 0.25, None, 1.0]), 1.75),
    ("increment", pa.nulls(4, pa.int64()), None),
    ("append", pa.array([[1], None, [], [1, None]]), [1, 1, None]),
    ("append", pa.array(["a", None, "b", "c"]), "abc"),
    ("append", pa.array([[{"x": 1}], None, None, [{"x": 2}]]), [{"x": 1}, {"x": 2}]),
    ("union", pa.array([["b", "a"], ["a", "c"], None, ["b"]]), ["b", "a", "c"]),
    ("max", pa.array(["m", None, "z", "a"]), "z"),
    ("min", pa.array([5, -(2**63), None, 9]), -(2**63)),
]


@both_types
@pytest.mark.parametrize("batches", [[[0], [1], [2], [3]], [[0], [3, 1, 2]], [[2, 0, 3, 1]]], ids=str)
def test_each_strategy_gives_the_same_however_rows_are_batched(tmp_path, type, batches):
    columns = {f"c{number}": values for number, (_, values, _) in enumerate(STRATEGIES)}
    rows = pa.table({"id": [1] * 4, "seq": range(4), **columns})
    strategies = {name: strategy for name, (strategy, _, _) in zip(columns, STRATEGIES, strict=True)}
    table = lw.Table.create(
        tmp_path / "t", rows.schema, key="id", ordering="seq", type=type, merge="partial", strategies=strategies
    )
    for chosen in batches:
        table.upsert(rows.take(chosen))
    assert state(table, list(columns)) == [tuple(expected for _, _, expected in STRATEGIES)]


def test_a_partial_update_needs_only_its_key_and_ordering(tmp_path):
    table = create_orders(tmp_path, merge="partial")
    table.upsert(batch(order("a", 1, "open", "us")))
    table.upsert(pa.table({"id": ["a"], "seq": [2], "note": ["new"]}))
    assert state(table, ["status", "region", "note"]) == [("open", "us", "new")]


def test_an_increment_that_overflows_is_refused(tmp_path):
    rows = pa.table({"id": [1], "n": [2**63 - 1]})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", merge="partial", strategies={"n": "increment"})
    table.upsert(rows)
    before = files_in(table)
    with pytest.raises(lw.DataError, match="'n' would be incremented past"):
        table.upsert(rows)
    assert files_in(table) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"merge": "partial", "strategies": {"status": "increment"}}, "needs a number, but 'status' is string"),
        ({"merge": "partial", "strategies": {"seq": "max"}}, "'seq' cannot have a strategy"),
        ({"merge": "partial", "strategies": {"status": "sum"}}, "'increment'"),
        ({"strategies": {"status": "max"}}, "only under merge 'partial'"),
        ({"merge": "newest"}, "first_wins or your own"),
        ({"buckets": 4, "key_scope": "table"}, "needs key_scope 'partition'"),
        ({"partition_by": "day(seq)"}, "must be timestamp or date"),
        ({"tombstone_ttl": timedelta(0)}, "tombstone_ttl"),
    ],
    ids=str,
)
def test_a_rule_that_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(lw.ConfigError, match=message):
        create_orders(tmp_path, **settings)


@both_types
def test_first_wins_drops_and_counts_a_repeated_key(tmp_path, type):
    table = create_orders(tmp_path, type, merge="first_wins")
    assert table.upsert(batch(order("O-7", 10, "open"), order("O-7", 12, "paid"))).summary.rows_ignored == 1
    for seq in (10, 11, 14):
        summary = table.upsert(batch(order("O-7", seq, "paid", region="us"))).summary
        assert (summary.losers_dropped, summary.files_written) == (1, 0)
        table.maintenance.compact()
    assert state(table, ["seq", "status"]) == [(10, "open")]


@both_types
def test_first_wins_forgets_a_key_after_its_time_to_live(tmp_path, type):
    clock = SteppingClock()
    location = create_orders(tmp_path, type, merge="first_wins", first_wins_ttl="1h").location
    table = lw.Table.open(location, clock=clock)
    table.upsert(batch(order("kept", 5), order("deleted", 5)))
    table.delete(pa.table({"id": ["deleted"]}))
    for minutes, seq, visible in [
        (59, 2, [("kept", 5)]),
        (2, 3, [("deleted", 3), ("kept", 3)]),
        (30, 4, [("deleted", 3), ("kept", 3)]),
    ]:
        clock.advance(minutes=minutes)
        table.upsert(batch(order("kept", seq), order("deleted", seq)))
        assert state(table) == visible


@both_types
def test_a_table_records_its_own_rule_and_a_writer_that_lacks_it_refuses(tmp_path, type):
    def bids(*amounts):
        return pa.table({"id": [1] * len(amounts), "n": amounts})

    class Other(KeepsHighest):
        pass

    table = lw.Table.create(tmp_path / "t", bids(1).schema, key="id", type=type, merge=KeepsHighest())
    table.upsert(bids(5, 9, 7))
    assert table.upsert(bids(3)).summary.files_written == 0
    table.upsert(bids(10))

    stranger = lw.Table.open(table.location)
    with pytest.raises(lw.ContractError, match="KeepsHighest, which this writer lacks"):
        stranger.upsert(bids(1))
    with pytest.raises(lw.ContractError, match=r"custom:KeepsHighest.*custom:Other"):
        lw.Table.open(table.location, merge=Other())
    stranger.maintenance.compact()
    assert state(stranger, ["n"]) == [(10,)]


@pytest.mark.parametrize(
    ("merge", "message"),
    [
        (lambda older, newer: 1 / 0, "ZeroDivisionError"),
        (lambda older, newer: newer.take([1, 0]), "in the same order"),
        (lambda older, newer: newer.slice(1), "a row for each key"),
        (lambda older, newer: newer.drop_columns(["status"]), "lacks the column 'status'"),
    ],
)
def test_a_rule_that_misbehaves_writes_nothing(tmp_path, merge, message):
    table = create_orders(tmp_path, merge=type("Faulty", (lw.MergeRule,), {"merge": staticmethod(merge)})())
    table.upsert(batch(order("a", 1), order("b", 1)))
    before = files_in(table)
    with pytest.raises(lw.DataError, match=f"Faulty failed: .*{message}"):
        table.upsert(batch(order("a", 2), order("b", 2)))
    assert files_in(table) == before


@pytest.mark.parametrize(
    ("type", "keep", "kept"), [("merge_on_read", None, 2), ("merge_on_read", False, 0), ("copy_on_write", None, 0)]
)
def test_only_updates_that_lose_to_a_live_row_are_logged_and_the_commit_counts_both_kinds(tmp_path, type, keep, kept):
    table = lw.Table.open(create_orders(tmp_path, type, keep_late_updates=keep).location)
    table.upsert(batch(order("live", 10), order("dead", 10, deleted=True)))
    commit = table.upsert(batch(order("live", 1), order("live", 2), order("live", 3, deleted=True), order("dead", 4)))
    assert (commit.summary.losers_kept, commit.summary.losers_dropped) == (kept, 4 - kept)
    assert table.history(summaries=True)[-1].summary == commit.summary
    assert sorted(state(table, view="all_versions")) == [*[("live", 1), ("live", 2)][:kept], ("live", 10)]


@both_types
def test_several_ordering_fields_compare_left_to_right(tmp_path, type):
    def at(file, position):
        return pa.table({"id": [1], "file": [file], "position": [position]})

    table = lw.Table.create(tmp_path / "t", at(1, 1).schema, key="id", ordering=["file", "position"], type=type)
    for file, position in [(7, 95), (7, 410), (6, 999), (7, 409)]:
        table.upsert(at(file, position))
    table.delete(at(7, 400))
    assert state(table, ["file", "position"]) == [(7, 410)]


@pytest.mark.parametrize(
    "pair",
    [
        ("2026-03-01 10:00:00", "2026-03-01T09:30:00Z"),
        ("2026-03-01T10:00:00+05:30", "2026-03-01T09:00:00+01:00"),
        ("2026-03-01T10:00:00Z", "2026-03-01T10:00:00.5Z"),
        ("28/02/2026", "01/03/2026"),
    ],
)
def test_times_that_do_not_sort_as_text_are_never_compared_as_text(tmp_path, pair):
    first, second = (pa.table({"id": [1], "at": [text]}) for text in pair)
    table = lw.Table.create(tmp_path / "t", first.schema, key="id", ordering="at")
    for write in (
        lambda: table.upsert(pa.concat_tables([first, second])),
        lambda: (table.upsert(first), table.upsert(second)),
    ):
        with pytest.raises(lw.DataError, match=r"'at' is text.*do not sort as text"):
            write()


def test_times_spelt_alike_may_be_text(tmp_path):
    rows = pa.table({"id": [1, 1], "at": ["2026-03-01T10:30:00+01:00", "2026-03-01T09:30:00+01:00"]})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", ordering="at")
    table.upsert(rows)
    assert table.scan().to_arrow().equals(rows[:1])
