from datetime import UTC, datetime

import pyarrow as pa
import pytest

import lakewright as lw
from tests.tables import batch, create_orders, files_in, order, state, typed_rows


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
        {"buckets": 2, "key_scope": None},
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
