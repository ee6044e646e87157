"""Bad input gets an error that names the cause, and leaves the table as it was."""

import math
import pickle
from datetime import UTC, datetime
from decimal import Decimal
from functools import reduce
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.tables import ORDERS, TABLE_TYPES, batch, create_orders, files_in, order

GOOD = batch(order("a", 2), order("b", 2))


def replaced(name, values):
    return GOOD.set_column(ORDERS.get_field_index(name), name, pa.array(values))


BAD_BATCHES = {
    "lack the key column 'id'": GOOD.drop_columns(["id"]),
    "lack the ordering column 'seq'": GOOD.drop_columns(["seq"]),
    "lack the partition column 'region'": GOOD.drop_columns(["region"]),
    "Key column 'id' is null in row 2": replaced("id", ["a", None]),
    "Key column 'id' holds empty text": replaced("id", ["a", ""]),
    "the limit is 16384": replaced("id", ["a", "x" * 20_000]),
    "Ordering column 'seq' is null in row 1": replaced("seq", [None, 1]),
    "'seq' is string, but the table holds int64": replaced("seq", ["1", "2"]),
    "'seq' is double, and has a value": replaced("seq", [1.0, 2.5]),
    "'deleted' is int64, but the table holds bool": replaced("deleted", [0, 1]),
    "'region' holds a value too long": replaced("region", ["eu", "x" * 300]),
    "'an extra' has a name that Hudi cannot store": GOOD.append_column("an extra", pa.array([1, 2])),
    "'status' is given twice": GOOD.append_column("STATUS", pa.array(["x", "y"])),
    "Cannot read rows from a list": GOOD.to_pylist(),
    "could not be read as Arrow: ValueError": pd.DataFrame([["a", 1, 2]], columns=["id", "seq", "seq"]),
    "could not be read as Arrow": pd.DataFrame({"id": ["a", 1], "seq": [1, 2]}),
}


@pytest.mark.parametrize("message", BAD_BATCHES)
@pytest.mark.parametrize("write", ["upsert", "bulk_insert"])
def test_a_bad_batch_is_refused_whole(tmp_path, write, message):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    before = files_in(table)
    with pytest.raises(lw.DataError, match=message) as refusal:
        getattr(table, write)(BAD_BATCHES[message])
    assert "xxx" not in str(refusal.value)
    assert files_in(table) == before


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_an_input_that_fails_midway_writes_nothing_and_keeps_its_error(tmp_path, type):
    def batches():
        yield from GOOD.to_batches() * 200
        raise ConnectionError("the source went away")

    table = create_orders(tmp_path, type, memory_budget=2048)
    before = files_in(table)
    with pytest.raises(ConnectionError, match="went away"):
        table.bulk_insert(pa.RecordBatchReader.from_batches(ORDERS, batches()))
    assert files_in(table) == before


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        (pa.float64(), pa.array([2**53 + 1])),
        (pa.decimal128(5, 2), pa.array([Decimal("1.005")])),
        (pa.decimal128(5, 2), pa.array([1000])),
        (pa.decimal128(5, 2), pa.array([1.005])),
        (pa.float64(), pa.array([Decimal("0.12345678901234567891")])),
        (pa.timestamp("ns", "UTC"), pa.array([1], pa.timestamp("ns", "UTC"))),
        (pa.timestamp("us", "UTC"), pa.array([1], pa.timestamp("us"))),
        (pa.date32(), pa.array([datetime(2026, 3, 1, 10, tzinfo=UTC)])),
        (pa.string(), pa.array([1])),
        (pa.list_(pa.int32()), pa.array([[0.5]])),
        (pa.struct({"a": pa.int64()}), pa.array([{"a": "one"}])),
    ],
    ids=str,
)
def test_a_value_that_would_change_is_refused(tmp_path, stored, given):
    table = lw.Table.create(tmp_path / "t", pa.schema({"id": pa.int64(), "v": stored}), key="id")
    with pytest.raises(lw.DataError, match="Column 'v"):
        table.upsert(pa.table({"id": [1], "v": given}))


def test_nan_cannot_order_rows(tmp_path):
    rows = pa.table({"id": [1], "ts": [math.nan]})
    with pytest.raises(lw.DataError, match="'ts' is NaN in row 1"):
        lw.Table.create(tmp_path / "t", rows.schema, key="id", ordering="ts").upsert(rows)


@pytest.mark.parametrize("first", ["1,b:2", "__empty__"])
def test_a_composite_key_that_could_spell_another_is_refused(tmp_path, first):
    rows = pa.table({"a": [first], "b": ["3"]})
    with pytest.raises(lw.DataError, match="stored alike"):
        lw.Table.create(tmp_path / "t", rows.schema, key=["a", "b"]).upsert(rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"key": "order_id"}, "key column 'order_id' is missing"),
        ({"key": []}, "key: "),
        ({"key": ["id", "id"]}, "named twice"),
        ({"ordering": "ts"}, "ordering column 'ts' is missing"),
        ({"ordering": None, "merge": "event_time"}, "set `ordering`"),
        ({"partition_by": "country"}, "partition_by column 'country' is missing"),
        ({"delete_marker": "status"}, "'status' is string, but must be boolean"),
        ({"type": "mor"}, "type: .*'merge_on_read'"),
        ({"version": 7}, "version: "),
        ({"max_file_size": 0}, "max_file_size: "),
    ],
    ids=str,
)
def test_a_contract_that_cannot_hold_creates_nothing(tmp_path, settings, message):
    with pytest.raises(lw.ConfigError, match=message):
        create_orders(tmp_path, **settings)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (("v", pa.time64("us")), "'v' is time64"),
        (("v", pa.null()), "declare one"),
        (("v", pa.map_(pa.int32(), pa.string())), "keys must be text"),
        (("v", pa.decimal256(40, 0)), "at most 38 digits"),
        (("v", reduce(lambda inner, _: pa.list_(inner), range(40), pa.int32())), "more than 32 deep"),
        (("order id", pa.string()), "Rename it"),
        (("ID", pa.string()), "ignores case"),
    ],
)
def test_a_column_that_hudi_cannot_hold_is_refused(tmp_path, field, message):
    with pytest.raises(lw.DataError, match=message):
        lw.Table.create(tmp_path / "t", pa.schema([("id", pa.int64()), field]), key="id")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"type": "copy_on_write"}, "type is 'merge_on_read', not 'copy_on_write'"), ({"key": "status"}, "key is")],
)
def test_a_tables_type_and_key_cannot_change(tmp_path, change, message):
    table = create_orders(tmp_path)
    table.upsert(GOOD)
    before = files_in(table)
    with pytest.raises(lw.TableExistsError, match=message):
        create_orders(tmp_path, **change)
    with pytest.raises(lw.ContractError, match=message):
        table.check_contract(create_orders(tmp_path / "other", **change).contract)
    assert files_in(table) == before


def test_a_folder_that_is_no_table_is_neither_opened_nor_taken_over(tmp_path):
    (tmp_path / "orders").mkdir()
    (tmp_path / "orders" / "notes.txt").write_text("mine")
    for path in ("orders", "missing", "orders/notes.txt"):
        with pytest.raises(lw.TableNotFoundError, match="not a Hudi table"):
            lw.Table.open(tmp_path / path)
    with pytest.raises(lw.TableExistsError, match="holds files"):
        create_orders(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["orders", "notes.txt"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("lakewright.format.version=1", ""), "another engine"),
        (lambda text: text.replace("lakewright.format.version=1", "lakewright.format.version=2"), "newer lakewright"),
    ],
)
def test_a_table_that_we_would_harm_is_not_changed(tmp_path, edit, message):
    table = create_orders(tmp_path)
    properties = Path(table.location, ".hoodie/hoodie.properties")
    properties.write_text(edit(properties.read_text()))
    for change in (lambda: table.upsert(GOOD), table.maintenance.compact, table.maintenance.clean):
        with pytest.raises(lw.UnsupportedTableError, match=message):
            change()


def test_errors_survive_pickling(tmp_path):
    with pytest.raises(lw.LakewrightError) as raised:
        lw.Table.open(tmp_path)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy)) == (lw.TableNotFoundError, str(raised.value))
