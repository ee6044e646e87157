"""Columns are renamed, dropped and retyped in place, in one commit."""

import re
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.commit.builder import CommitBuilder
from tests.support.tables import files_in

LAYOUTS = {
    "copy_on_write": {},
    "merge_on_read": {"type": "merge_on_read"},
    "version 6": {"type": "merge_on_read", "version": 6},
    "non_blocking": {"type": "merge_on_read", "buckets": 2, "concurrency": "non_blocking"},
}


def create(folder, **settings):
    """Key 3 is deleted, and under merge-on-read both changes are in logs."""
    rows = pa.table({"id": [1, 2, 3], "seq": [1, 1, 1], "p": [7, 8, 8], "note": ["a", "b", "c"], "fax": [11, 12, 13]})
    table = lw.Table.create(folder, rows.schema, key="id", ordering="seq", partition_by="p", **settings)
    table.upsert(rows)
    table.upsert(pa.table({"id": [2], "seq": [2], "p": [8], "note": ["B"]}))
    table.delete(pa.table({"id": [3], "seq": [5], "p": [8]}))
    return table


def rows_of(table, *columns, **scan):
    return table.scan(**scan).to_arrow().sort_by("id").select(columns or table.schema.names).to_pydict()


@pytest.fixture(params=LAYOUTS)
def table(request, tmp_path):
    return create(tmp_path, **LAYOUTS[request.param])


def test_two_half_null_columns_become_one_and_a_dropped_name_starts_empty(table):
    before = table.upsert(pa.table({"id": [1], "seq": [2], "p": [7], "remark": ["A"]}))
    altered = table.alter_columns(renamed={"note": "remark"}, dropped="fax")
    assert rows_of(table) == {"id": [1, 2], "seq": [2, 2], "p": [7, 8], "remark": ["A", "B"]}
    assert table.alter_columns(renamed={"note": "remark"}, dropped="fax") is None
    assert table.changes(before.completed or before.requested).to_arrow().num_rows == 0

    table.upsert(pa.table({"id": [1, 3], "seq": [3, 3], "p": [7, 8], "fax": ["new", "late"]}))
    assert rows_of(table, "remark", "fax") == {"remark": ["A", "B"], "fax": ["new", None]}
    assert rows_of(table, "note", "fax", as_of=before.requested) == {"note": ["a", "B"], "fax": [11, 12]}
    assert rows_of(table, "remark", as_of=altered.requested) == {"remark": ["A", "B"]}
    table.maintenance.restore(before.requested)
    assert rows_of(table, "note", "fax") == {"note": ["a", "B"], "fax": [11, 12]}


def test_keys_and_partitions_become_text_and_still_find_their_rows_and_tombstones(table):
    table.alter_columns(types={"id": pa.string(), "p": pa.string(), "fax": pa.decimal128(6, 2)})
    table.upsert(
        pa.table({"id": ["1", "3", "A"], "seq": [4, 4, 4], "p": ["7", "8", "x"], "note": ["A", "late", "new"]})
    )
    expected = {"id": ["1", "2", "A"], "note": ["A", "B", "new"], "fax": [Decimal(11), Decimal(12), None]}
    assert rows_of(table, "id", "note", "fax") == expected


def test_an_ordering_column_becomes_a_decimal(tmp_path):
    table = create(tmp_path, type="merge_on_read")
    table.alter_columns(types={"seq": pa.decimal128(38, 18)})
    table.upsert(pa.table({"id": [1, 2, 3], "seq": [1.5] * 3, "p": [7, 8, 8], "note": ["x"] * 3}))
    assert rows_of(table, "note") == {"note": ["x", "B"]}


def test_fields_are_altered_at_any_depth_and_a_chain_of_names_is_followed(tmp_path):
    rows = pa.table({"id": [1, 2], "a": [{"zip": 1, "fax": 2, "in": [{"day": date(2026, 3, 1)}]}, None]})
    table = lw.Table.create(tmp_path, rows.schema, key="id")
    table.upsert(rows)
    kind = pa.struct({"code": pa.string(), "in": pa.list_(pa.struct({"day": pa.string()}))})
    table.alter_columns(renamed={"a": "b", "b": "c", "c.zip": "code"}, dropped=["c.fax"], types={"c": kind})
    assert rows_of(table) == {"id": [1, 2], "c": [{"code": "1", "in": [{"day": "2026-03-01"}]}, None]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"renamed": {"id": "key"}}, r"'id' is in the key.*renamed: \{key: id\}"),
        ({"renamed": {"fax": "seq"}}, "'seq' orders the rows"),
        ({"dropped": ["p"]}, "'p' names the partitions"),
        ({"renamed": {"note": "fax", "fax": "note"}}, "swap names"),
        ({"types": {"seq": pa.string()}}, "would not order"),
        ({"types": {"id": pa.float64()}}, "it is in the key"),
        ({"types": {"note": pa.int64()}}, "does not hold its values"),
        ({"types": {"fax": pa.decimal128(2, 1)}}, "not altered. Column 'fax'"),
        ({"types": {"fx": pa.string()}}, "no column 'fx'"),
    ],
)
def test_a_change_that_is_not_sound_leaves_the_table_as_it_was(tmp_path, changes, message):
    table = create(tmp_path)
    before = files_in(table)
    with pytest.raises(lw.LakewrightError, match=message):
        table.alter_columns(**changes)
    assert files_in(table) == before


def test_an_interrupted_alteration_shows_nothing_and_runs_again(table, monkeypatch):
    before = rows_of(table)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(CommitBuilder, "commit", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        table.alter_columns(dropped="fax")
    assert rows_of(table) == before
    assert table.alter_columns(dropped="fax")


def test_a_write_that_spans_it_brings_nothing_back(table):
    rows = pa.table({"id": [1], "seq": [3], "p": [7]})
    with table.open_write("upsert", rows.schema) as write:
        write.append([rows])
        table.alter_columns(renamed={"note": "remark"}, dropped="fax")
        write.commit()
    assert rows_of(table) == {"id": [1, 2], "seq": [3, 2], "p": [7, 8], "remark": ["a", "B"]}


def test_a_compaction_that_was_planned_before_still_runs(tmp_path):
    table = create(tmp_path, type="merge_on_read")
    table.maintenance.compact(step="schedule")
    table.alter_columns(renamed={"note": "remark"}, types={"fax": pa.string()})
    table.maintenance.compact(step="execute")
    assert {each.state for each in table.history()} == {"completed"}
    assert rows_of(table, "remark", "fax") == {"remark": ["a", "B"], "fax": ["11", "12"]}


def test_changes_are_read_in_two_steps_across_a_rename(table):
    table.alter_columns(renamed={"note": "remark"})
    with pytest.raises(lw.errors.TimeRangeError, match="two steps") as refusal:
        table.changes("earliest", cdc=True)
    cut = re.search(r"`until` (\d+)", str(refusal.value))[1]
    earlier, later = (table.changes(*times, cdc=True).to_arrow() for times in [("earliest", cut), (cut,)])
    assert sorted(row["note"] for row in earlier["after"].drop_null().to_pylist()) == ["B", "a", "b", "c"]
    assert sorted(row["remark"] for row in later["after"].drop_null().to_pylist()) == ["B", "a"]


def test_a_null_that_may_have_been_meant_stops_the_join_until_it_is_settled(table):
    nulls = pa.nulls(2, pa.string())
    table.upsert(pa.table({"id": [1, 2], "seq": [3, 3], "p": [7, 8], "remark": nulls}))
    with pytest.raises(lw.DataError, match=r"'remark' is null in 2 rows with a value under 'note'.*keep_old=True"):
        table.alter_columns(renamed={"note": "remark"})
    table.upsert(pa.table({"id": [1], "seq": [3], "p": [7], "note": nulls[:1]}))
    table.alter_columns(renamed={"note": "remark"}, keep_old=True)
    assert rows_of(table, "remark") == {"remark": [None, "B"]}
