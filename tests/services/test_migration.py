from datetime import UTC, datetime

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.tables import batch, create_orders, files_in, order, state, typed_rows


@pytest.fixture
def old(tmp_path):
    table = create_orders(tmp_path)
    move = lw.CheckpointMove("drops", None, "7", {"list.json": b"[]"})
    table.upsert(batch(order("a", 1), order("b", 1, region="us"), order("gone", 1)), checkpoint=move)
    table.upsert(batch(order("a", 2), order("gone", 9, deleted=True)))
    return table


@pytest.mark.parametrize(
    "change",
    [
        {"type": "copy_on_write"},
        {"partition_by": ["region", "status"]},
        {"partition_by": None},
        {"merge": "partial"},
    ],
    ids=str,
)
def test_the_new_table_has_the_rows_checkpoints_and_tombstones_and_the_old_is_untouched(old, tmp_path, change):
    before = files_in(old)
    report = old.migrate(tmp_path / "new", **change)

    assert (report.identical, report.rows_before, report.rows_after, report.tombstones_carried) == (True, 2, 2, 1)
    assert any(line.startswith(next(iter(change))) for line in report.changes)
    assert files_in(old) == before
    new = lw.Table.open(tmp_path / "new")
    assert (new.checkpoints(), new.read_side_file("list.json")) == ({"drops": "7"}, b"[]")
    new.upsert(batch(order("gone", 8)))
    assert state(new) == state(old)


def test_a_dry_run_creates_nothing(old, tmp_path):
    assert old.migrate(tmp_path / "new", type="copy_on_write", dry_run=True).rows_before == 2
    assert not (tmp_path / "new").exists()


def test_tombstones_that_cannot_be_carried_take_the_users_word_and_merged_rows_are_reported(old, tmp_path):
    with pytest.raises(lw.ContractError, match=r"remembers 1 delete.*key column"):
        old.migrate(tmp_path / "new", key="status")
    report = old.migrate(tmp_path / "new", key="status", forget_deletes=True)
    assert (report.identical, report.rows_after, report.tombstones_dropped) == (False, 1, 1)


def test_text_can_become_a_timestamp(tmp_path):
    rows = pa.table({"id": [1, 2], "at": ["2026-03-01 10:00:00", "2026-03-01T15:00:00+05:30"]})
    old = lw.Table.create(tmp_path / "old", rows.schema, key="id", ordering="at")
    old.upsert(rows)
    assert old.migrate(tmp_path / "new", columns={"at": pa.timestamp("us", "UTC")}).identical
    assert state(lw.Table.open(tmp_path / "new"), ["id", "at"]) == [
        (1, datetime(2026, 3, 1, 10, tzinfo=UTC)),
        (2, datetime(2026, 3, 1, 9, 30, tzinfo=UTC)),
    ]


def test_every_column_type_can_be_compared(tmp_path):
    old = lw.Table.create(tmp_path / "old", typed_rows([0], 1).schema, key="id")
    old.upsert(typed_rows(range(9), 1))
    assert old.migrate(tmp_path / "new", partition_by="flag").identical


def test_a_new_delete_marker_gets_its_column(tmp_path):
    rows = pa.table({"id": [1, 2]})
    old = lw.Table.create(tmp_path / "old", rows.schema, key="id")
    old.upsert(rows)
    assert old.migrate(tmp_path / "new", delete_marker="gone").identical
    new = lw.Table.open(tmp_path / "new")
    new.upsert(pa.table({"id": [1], "gone": [True]}))
    assert state(new, ["id"]) == [(2,)]


def test_tombstones_of_the_whole_table_do_not_silently_shrink_to_one_partition(old, tmp_path):
    with pytest.raises(lw.ContractError, match="key scope"):
        old.migrate(tmp_path / "new", buckets=2)
    assert old.migrate(tmp_path / "new", buckets=2, forget_deletes=True).identical


def test_a_key_deleted_in_several_partitions_keeps_its_highest_tombstone(tmp_path):
    old = create_orders(tmp_path, key_scope="partition")
    old.delete(batch(order("a", 30)))
    old.delete(batch(order("a", 10, region="us")))
    old.migrate(tmp_path / "new", key_scope="table")
    assert lw.Table.open(tmp_path / "new").upsert(batch(order("a", 20))).summary.rows_inserted == 0


def test_settings_that_followed_from_a_changed_one_change_with_it(tmp_path):
    old = create_orders(tmp_path, ordering=None)
    old.migrate(tmp_path / "ordered", ordering="seq")
    assert lw.Table.open(tmp_path / "ordered").contract.merge == "event_time"
    old = create_orders(tmp_path / "p", merge="partial", strategies={"status": "append"})
    assert old.migrate(tmp_path / "whole", merge="event_time").identical
    with pytest.raises(lw.ConfigError, match="cannot become text"):
        old.migrate(tmp_path / "text", columns={"seq": pa.string()})


INSTANT, TEN = pa.timestamp("us", "UTC"), datetime(2026, 3, 1, 10, tzinfo=UTC)


@pytest.mark.parametrize(
    ("deleted_at", "around"),
    [(pa.array(["2026-03-01 10:00"]), [TEN.replace(hour=9), TEN]), (pa.array([5], pa.int32()), [4, 5])],
)
def test_tombstones_follow_their_ordering_column_to_a_new_type(tmp_path, deleted_at, around):
    rows, around = pa.table({"id": [1], "at": deleted_at}), pa.table({"id": [1, 1], "at": around})
    old = lw.Table.create(tmp_path / "old", rows.schema, key="id", ordering="at")
    old.delete(rows)
    old.migrate(tmp_path / "new", columns={"at": around["at"].type})
    new = lw.Table.open(tmp_path / "new")
    assert [new.upsert(around.slice(n, 1)).summary.rows_inserted for n in (0, 1)] == [0, 1]


def converted(folder, value, kind):
    rows = pa.table({"id": [1], "x": [value]})
    old = lw.Table.create(folder / "old", rows.schema, key="id")
    old.upsert(rows)
    old.migrate(folder / "new", columns={"x": kind})
    return lw.Table.open(folder / "new").scan().to_arrow()["x"][0].as_py()


@pytest.mark.parametrize(
    ("value", "kind", "result"),
    [
        (7, pa.string(), "7"),
        ("1.50", pa.float64(), 1.5),
        (TEN.date(), INSTANT, TEN.replace(hour=0)),
        (TEN.replace(tzinfo=None), INSTANT, TEN),
        ("2026-03-01", INSTANT, TEN.replace(hour=0)),
        ("2026-03-01 10:00:00 UTC", INSTANT, TEN),
    ],
)
def test_a_column_can_take_another_type(tmp_path, value, kind, result):
    assert converted(tmp_path, value, kind) == result


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("9007199254740993", pa.float64()),
        ("1e400", pa.float64()),
        ("007", pa.int64()),
        ("2026-03-01 10:00", pa.date32()),
        ("soon", INSTANT),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused(tmp_path, value, kind):
    with pytest.raises(lw.DataError, match="'x' holds a value that is not exactly") as refusal:
        converted(tmp_path, value, kind)
    assert refusal.value.values == f"'{value}'"
