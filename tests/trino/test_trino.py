"""Trino finds our tables through a Hive metastore that we synced, and reads their base files."""

from datetime import UTC, date, datetime

import pytest

from tests.catalog.lake import Lake, orders
from tests.catalog.metastore import HiveDatabase, running_metastore
from tests.interop.life import COLUMNS, FINAL_ROWS, life, widening
from tests.support.tables import TABLE_TYPES, create_orders, state, typed_rows
from tests.trino.server import TrinoError, running_trino

pytestmark = pytest.mark.trino

# Trino gives the null partition of a text column as the two characters \N.
ORDERS = r"SELECT id, seq, status, nullif(region, '\N') FROM {}"


@pytest.fixture(scope="module")
def metastore_port(tmp_path_factory):
    with running_metastore(tmp_path_factory.mktemp("metastore")) as port:
        yield port


@pytest.fixture(scope="module")
def trino(metastore_port, tmp_path_factory):
    with running_trino(tmp_path_factory.mktemp("trino"), metastore_port) as trino:
        yield trino


@pytest.fixture
def hive(metastore_port):
    return HiveDatabase(metastore_port)


@pytest.fixture
def lake(tmp_path, hive):
    return Lake(tmp_path, hive.settings)


@pytest.fixture
def query(trino, hive):
    return lambda statement, table="orders": sorted(trino.sql(statement.format(f"{hive.name}.{table}")), key=repr)


@pytest.mark.slow
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_it_agrees_after_every_write_and_service(lake, query, type):
    lake.configure(type=type, readers=["trino"], delete_marker="deleted")
    table = create_orders(lake.folder / "lake", type, version=6)
    names = ["orders", "orders_ro", "orders_rt"] if type == "merge_on_read" else ["orders"]
    for step in life(table):
        lake.sync(compare=False)
        for name in names:
            assert query(ORDERS, name) == state(table, COLUMNS, view="read_optimized"), (step, name)
    assert len(table.history(archived=True)) > len(table.history())
    table.maintenance.compact()
    assert query(ORDERS) == FINAL_ROWS


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_it_reads_a_widened_column_from_old_and_new_files(lake, query, type):
    lake.configure(type=type)
    seen = []
    for _ in widening(lake.folder / "lake" / "orders", type=type, version=6):
        lake.sync(compare=False)
        seen.append(query("SELECT id, qty, typeof(qty) FROM {}"))
    wide = [("p", 5_000_000_000, "bigint"), ("q", 2, "bigint")]
    before_compaction = [("p", 1, "bigint"), wide[1]] if type == "merge_on_read" else wide
    assert seen == [before_compaction, wide, wide]


def test_it_reads_every_kind_of_column(lake, query):
    lake.configure(partition_by=None, readers=["trino"])
    lake.ingest(typed_rows([0, 1, 2], 1))
    expected = {
        "flag": [True, False],
        "i32": [-(2**31), 2**31 - 1],
        "i64": [-(2**63), 2**63 - 1],
        "f32": [-0.0, "Infinity"],
        "f64": ["NaN", 1e-308],
        "text": ["", "naïve 日本語 😀\n\0"],
        "blob": ["", "AP8="],
        "money": ["-1.5000", "99999999999999.9999"],
        "huge": ["-" + "9" * 38, "9" * 38],
        "day": ["0001-01-01", "9999-12-31"],
        "at": ["2025-06-15 15:06:40.123456000", "1000-01-01 00:00:00.000000000"],
        "matrix": [[[1], []], [None, [2, None]]],
        "labels": [{}, {"a": 1, "b": None}],
        "point": [[1.0, ["a"], "1.25"], [None, None, None]],
        "singles": [[[1]], [[None]]],
    }
    rows = query(f"SELECT id, {', '.join(expected)} FROM {{}}")
    found = dict(zip(["id", *expected], map(list, zip(*rows, strict=True)), strict=True))
    assert found == {"id": [0, 1, 2]} | {name: [*values, None] for name, values in expected.items()}


def test_a_null_date_partition_fails_the_queries_that_do_not_leave_it_out(lake, query):
    lake.configure(partition_by=["due", "day(created)"], readers=["trino"])
    lake.ingest(orders("eu", "us", due=[date(2026, 3, 1), None], created=[datetime(2026, 2, 9, 8, tzinfo=UTC)] * 2))
    assert query("SELECT region, due, created_day FROM {} WHERE due IS NOT NULL") == [
        ("eu", "2026-03-01", "2026-02-09")
    ]
    with pytest.raises(TrinoError, match="Can not parse partition value"):
        query("SELECT due FROM {}")


@pytest.mark.parametrize("version", [8, 9])
def test_it_reads_a_newer_version_only_until_that_is_first_archived(lake, query, version):
    lake.configure(version=version)
    for seq in (1, 2, 3):
        lake.ingest(orders("eu", seq=seq))
    assert query("SELECT seq FROM {}") == [(3,)]
    lake.table.maintenance.clean(retain_commits=1)
    lake.table.maintenance.archive(keep_commits=1)
    with pytest.raises(TrinoError, match="does not support Parquet file reader"):
        query("SELECT seq FROM {}")
