"""Schemas change by name, and never lose a value."""

from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.faults import Intercepted, is_data_file, once
from tests.support.tables import TABLE_TYPES, files_in, state

pytestmark = pytest.mark.parametrize("type", TABLE_TYPES)


def created(folder, type, rows, **contract):
    table = lw.Table.create(folder / "t", rows.schema, key="id", type=type, **contract)
    table.upsert(rows)
    return table


def assert_rows(table, expected):
    for _ in ("before compaction", "after"):
        assert table.scan().to_arrow().sort_by("id").to_pylist() == expected
        table.maintenance.compact()


def test_an_int_becomes_a_long_also_in_files_that_are_not_rewritten(tmp_path, type):
    table = created(
        tmp_path, type, pa.table({"id": [1, 2], "p": ["p", "q"], "qty": pa.array([1, 2], pa.int32())}), partition_by="p"
    )
    first = table.history()[0]
    table.upsert(pa.table({"id": [1], "p": ["p"], "qty": [5_000_000_000]}))
    table.upsert(pa.table({"id": [3], "p": ["p"], "qty": pa.array([3], pa.int32())}))
    assert table.schema.field("qty").type == pa.int64()
    assert table.scan(as_of=first.requested).schema.field("qty").type == pa.int32()
    assert_rows(
        table, [{"id": 1, "p": "p", "qty": 5_000_000_000}, {"id": 2, "p": "q", "qty": 2}, {"id": 3, "p": "p", "qty": 3}]
    )


def test_a_column_that_a_batch_lacks_stays_in_the_table(tmp_path, type):
    table = created(tmp_path, type, pa.table({"id": [1, 2, 3], "note": ["a", "b", "c"]}))
    table.upsert(pa.table({"id": [1]}))
    table.maintenance.compact()
    table.upsert(pa.table({"id": [2], "note": ["again"]}))
    assert_rows(table, [{"id": 1, "note": "a"}, {"id": 2, "note": "again"}, {"id": 3, "note": "c"}])


def test_nested_fields_are_matched_by_name_and_added_at_any_depth(tmp_path, type):
    old = {"s": {"a": 1, "b": 2, "c": 3}, "all": [{"x": 1}], "by": [("k", {"x": 1})]}
    by = pa.map_(pa.string(), pa.struct({"x": pa.int64()}))
    table = created(
        tmp_path,
        type,
        pa.table({"id": [1, 2], "s": [old["s"]] * 2, "all": [old["all"]] * 2, "by": pa.array([old["by"]] * 2, by)}),
    )
    wider = pa.array([[("k", {"y": "new"})]], pa.map_(pa.string(), pa.struct({"y": pa.string()})))
    table.upsert(
        pa.table(
            {
                "tier": ["gold"],
                "id": [1],
                "s": [{"c": 30, "a": 10, "d": None}],
                "all": [[{"y": [1.5]}]],
                "by": wider,
                "later": [None],
            }
        )
    )
    assert_rows(
        table,
        [
            {
                "id": 1,
                "s": {"a": 10, "b": 2, "c": 30},
                "all": [{"x": None, "y": [1.5]}],
                "by": [("k", {"x": None, "y": "new"})],
                "tier": "gold",
            },
            {"id": 2, "s": old["s"], "all": [{"x": 1, "y": None}], "by": [("k", {"x": 1, "y": None})], "tier": None},
        ],
    )


def test_a_decimal_gains_digits(tmp_path, type):
    table = created(
        tmp_path, type, pa.table({"id": [1, 2], "price": pa.array([Decimal("42.50")] * 2, pa.decimal128(10, 2))})
    )
    table.upsert(pa.table({"id": [1], "price": pa.array([Decimal("42.5001")], pa.decimal128(20, 4))}))
    assert table.schema.field("price").type == pa.decimal128(20, 4)
    assert_rows(table, [{"id": 1, "price": Decimal("42.5001")}, {"id": 2, "price": Decimal("42.5000")}])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (
            {"id": pa.array([Decimal("1.0001")], pa.decimal128(20, 4))},
            r"'id' is decimal128\(20, 4\).*decimal128\(10, 2\)",
        ),
        ({"s": [{"n": 2**40}]}, r"'s.n' is int64.*int32"),
        ({"s": ["text"]}, r"'s' is string.*struct"),
    ],
    ids=["key", "nested", "another kind"],
)
def test_what_cannot_widen_is_refused_with_both_types_and_nothing_changes(tmp_path, type, column, message):
    key = {"id": pa.array([Decimal(1)], pa.decimal128(10, 2))}
    table = created(tmp_path, type, pa.table({**key, "s": pa.array([{"n": 1}], pa.struct({"n": pa.int32()}))}))
    before = files_in(table)
    with pytest.raises(lw.DataError, match=message):
        table.upsert(pa.table({**key, "new": [1], **column}))
    assert files_in(table) == before


def test_milliseconds_and_microseconds_are_compared_as_times(tmp_path, type):
    def at(millis, value, unit):
        return pa.table(
            {
                "id": [1],
                "ts": pa.array([millis], pa.timestamp("ms", "UTC")).cast(pa.timestamp(unit, "UTC")),
                "v": [value],
            }
        )

    table = created(tmp_path, type, at(1749999999123, "a", "us"), ordering="ts")
    table.upsert(at(1750000000123, "b", "ms"))
    table.upsert(at(1750000000122, "c", "ns"))
    assert_rows(table, [{"id": 1, "ts": datetime(2025, 6, 15, 15, 6, 40, 123000, tzinfo=UTC), "v": "b"}])


def test_an_ordering_column_widens_once_no_log_holds_a_delete_and_its_tombstones_still_hold(tmp_path, type):
    table = created(tmp_path, type, pa.table({"id": [1, 2], "ts": pa.array([5, 5], pa.int32())}), ordering="ts")
    table.delete(pa.table({"id": [2], "ts": [9]}))
    wide = pa.table({"id": [1, 2], "ts": [2**40, 8]})
    if type == "merge_on_read":
        with pytest.raises(lw.DataError, match=r"'ts' is int64.*int32"):
            table.upsert(wide)
        table.maintenance.compact()
    table.upsert(wide)
    assert_rows(table, [{"id": 1, "ts": 2**40}])


def test_two_writers_that_each_add_a_column_lose_neither(tmp_path, type):
    table = created(tmp_path, type, pa.table({"id": [1], "n": pa.array([1], pa.int32())}))
    hook = once(is_data_file, lambda: table.upsert(pa.table({"id": [2], "n": [2**40], "theirs": ["x"]})))
    lw.Table.open(Intercepted(table.location, hook)).upsert(
        pa.table({"id": [1], "n": pa.array([7], pa.int32()), "ours": ["y"]})
    )
    assert state(table, ["id", "n", "theirs", "ours"]) == [(1, 7, None, "y"), (2, 2**40, "x", None)]


def test_a_nested_null_type_waits_too(tmp_path, type):
    table = lw.Table.create(tmp_path / "t", pa.schema({"id": pa.int64()}), key="id", type=type)
    table.upsert(pa.table({"id": [1], "tags": [[]], "point": [{"a": None, "b": 1}], "blank": [{"a": None}]}))
    assert table.scan().to_arrow().to_pylist() == [{"id": 1, "point": {"b": 1}}]


def test_a_tombstones_float_widens_as_a_rows_does(tmp_path, type):
    rows = pa.table({"id": [1], "at": pa.array([0.1], pa.float32())})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", ordering="at", type=type)
    table.delete(rows)
    assert table.upsert(pa.table({"id": [1], "at": [0.1]})).summary.rows_inserted == 1
