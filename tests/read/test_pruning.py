"""A filter skips what it can, and never changes the answer."""

import math
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakewright as lw
from tests.support.faults import Intercepted
from tests.support.tables import TABLE_TYPES, batch, canonical, create_orders, order, state


def files_read(table, read):
    paths = set()
    read(lw.Table.open(Intercepted(table.location, lambda method, path: method == "read_range" and paths.add(path))))
    return paths


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_look_up_by_key_opens_only_the_files_that_may_hold_it(tmp_path, type):
    table = create_orders(tmp_path, type, partition_by=None, small_file_limit=0)
    for first in "acegi":
        table.upsert(batch(order(f"{first}1", 1), order(f"{first}2", 1)))
    table.upsert(batch(order("c1", 2), order("g2", 2)))

    assert state(table, where=pc.field("id") == "c1") == [("c1", 2)]
    assert len(files_read(table, lambda it: state(it, where=pc.field("id") == "c1"))) == (
        2 if type == "merge_on_read" else 1
    )
    assert len(files_read(table, lambda it: state(it, where="id IN ('a1', 'i2')"))) == 2
    assert files_read(table, lambda it: state(it, where="id = 'b'")) == set()


def test_a_condition_on_partition_columns_opens_no_other_partition(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1, region="eu/west"), order("b", 1, region="us"), order("c", 1, region=None)))
    for where, folder in [("region = 'eu/west' AND seq > 0", "region=eu%2Fwest"), ("region IS NULL", "region=__HIVE")]:
        (path,) = files_read(table, lambda it, where=where: state(it, where=where))
        assert path.startswith(folder)


def test_a_row_group_that_cannot_match_is_not_read(tmp_path):
    rows = pa.table(
        {"id": range(3000), "n": range(3000), "noise": [random.Random(n).randbytes(64) for n in range(3000)]}
    )
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id")
    table.upsert(rows)
    base = tmp_path / "t" / table.file_slices()[0].base.path
    damaged = bytearray(base.read_bytes())
    damaged[100_000] ^= 1
    base.write_bytes(damaged)
    assert table.scan(where="n > 3000").to_arrow().num_rows == 0
    with pytest.raises(lw.CorruptTableError):
        table.scan(where="n > 2000").to_arrow()


def test_rows_are_merged_before_they_are_filtered(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("updated", 1, "open"), order("kept", 9, "paid", region="us")))
    table.upsert(batch(order("updated", 2, "paid"), order("kept", 2, "open", region="us")))
    assert state(table, where="status = 'open'") == []
    assert state(table, ["id"], where="seq < 5") == [("updated",)]


CONDITIONS = [
    "id = 7",
    "id IN (3, 17, 99) OR n = 2",
    "id BETWEEN 10 AND 19 AND name = 'b'",
    "20 > id AND NOT (n = 1)",
    "n NOT IN (1, 2)",
    "n NOT IN (1, NULL)",
    "n IS NULL",
    "n > 1.5",
    "n < 99999999999",
    "n = seq",
    "x > 0.5",
    "NOT (x < 1)",
    "x <> 0.5",
    "name LIKE 'a%' OR name = ''",
    "name NOT ILIKE 'A_'",
    "p = 1 OR p IS NULL",
    "p <> 1 AND flag",
    "price >= 1.25",
    "price = 1.255",
    "day < DATE '2026-03-02'",
    "\"at\" >= '2026-03-01T05:30:00+05:30' AND \"AT\" < '2026-03-02'",
    "point.x = 1",
]


@pytest.fixture(scope="module", params=TABLE_TYPES)
def mixed(request, tmp_path_factory):
    rng = random.Random(0)
    values = {
        "seq": [1, 2, 3],
        "p": [1, 2, None],
        "n": [1, 2, 3, None],
        "x": [0.5, 2.0, None],
        "name": ["ab", "b", "", None],
        "flag": [True, False, None],
        "price": [Decimal("1.25"), Decimal("1.26"), Decimal("0.10")],
        "day": [date(2026, 3, 1), date(2026, 3, 2)],
        "at": [datetime(2026, 3, day, tzinfo=UTC) for day in (1, 2)],
        "point": [{"x": 1}, {"x": 2}, None],
    }

    def rows(ids):
        return pa.table({"id": ids, **{name: rng.choices(some, k=len(ids)) for name, some in values.items()}})

    folder = tmp_path_factory.mktemp("mixed") / "t"
    schema = rows(range(50)).schema
    table = lw.Table.create(
        folder, schema, key="id", ordering="seq", partition_by="p", type=request.param, small_file_limit=0
    )
    for first in range(0, 30, 5):
        table.upsert(rows(range(first, first + 5)))
    for _ in range(3):
        table.upsert(rows(rng.sample(range(30), 8)))
    table.delete(pa.table({"id": [4, 18]}))
    return table


@pytest.fixture(scope="module")
def copy_in_duckdb(mixed):
    with duckdb.connect() as database:
        database.execute("SET TimeZone = 'UTC'")
        database.register("everything", mixed.scan().to_arrow())
        database.execute("CREATE TABLE copied AS FROM everything")
        yield database


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_condition_gives_the_rows_that_duckdb_gives(mixed, copy_in_duckdb, condition):
    expected = copy_in_duckdb.sql(f"SELECT id FROM copied WHERE {condition}").to_arrow_table()
    assert canonical(mixed.scan(columns=["id"], where=condition).to_arrow()) == canonical(expected)


def test_statistics_never_hide_a_nan(tmp_path):
    rows = pa.table({"id": [1, 2], "x": [1.0, math.nan]})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id")
    table.upsert(rows)
    for where in (pc.field("x") != 1.0, ~(pc.field("x") > 0), pc.field("x").is_nan()):
        assert state(table, ["id"], where=where) == [(2,)]
