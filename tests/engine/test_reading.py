from datetime import datetime, timedelta, timezone
from pathlib import Path

import duckdb
import pytest

import lakewright as lw
from tests.tables import ORDERS, TABLE_TYPES, SteppingClock, batch, create_orders, order, state


@pytest.fixture
def table(tmp_path):
    table = create_orders(tmp_path)
    table.bulk_insert(batch(order("a", 1), order("b", 1, region="us"), order("c", 1, region="eu2")))
    table.upsert(batch(order("a", 2, "paid")))
    return table


def test_columns_come_in_the_order_asked_and_meta_columns_only_by_name(table):
    assert table.scan().schema == table.scan().to_arrow().schema == ORDERS
    assert state(table, ["status", "_hoodie_record_key"]) == [("open", "b"), ("open", "c"), ("paid", "a")]


def test_partitions_are_matched_whole(table):
    assert state(table, partitions=["region=eu"]) == [("a", 2)]
    assert state(table, partitions=["region=us", "region=mars"]) == [("b", 1)]
    assert state(table, partitions=[]) == []


def test_an_outer_partition_takes_in_those_nested_in_it(tmp_path):
    table = create_orders(tmp_path, partition_by=["region", "status"])
    table.upsert(batch(order("a", 1, "open"), order("b", 1, "paid"), order("c", 1, region="us")))
    assert state(table, partitions=["region=eu"]) == [("a", 1), ("b", 1)]
    assert state(table, partitions=["region=eu/status=paid"]) == [("b", 1)]


def test_a_scan_streams_counts_and_feeds_duckdb(table):
    scan = table.scan()
    assert scan.count() == scan.to_reader().read_all().num_rows == 3
    assert duckdb.connect().sql("SELECT sum(seq) FROM scan").fetchall() == [(4,)]


def test_a_scan_stays_the_same_while_others_commit(table):
    scan = table.scan(columns=["seq"])
    table.upsert(batch(order("a", 9), order("d", 9)))
    table.maintenance.compact()
    assert sorted(scan.to_arrow()["seq"].to_pylist()) == [1, 1, 2]


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_time_travel_takes_an_instant_a_datetime_or_iso_text(tmp_path, type):
    clock = SteppingClock()
    table = create_orders(tmp_path, type, clock=clock)
    first = table.upsert(batch(order("a", 1)))
    clock.advance(hours=1)
    table.upsert(batch(order("a", 2)))
    table.maintenance.compact()

    in_india = (clock.now() - timedelta(minutes=1)).astimezone(timezone(timedelta(hours=5.5)))
    for as_of in (first.requested, in_india, in_india.isoformat()):
        assert state(table, as_of=as_of) == [("a", 1)]
    assert state(table, as_of=clock.now()) == [("a", 2)]
    assert state(table, as_of="2020-01-01") == []


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"view": "realtime"}, "no view 'realtime'"),
        ({"columns": ["nope"]}, "no column 'nope'"),
        ({"columns": ["id", "id"]}, "each only once"),
        ({"partitions": ["eu"]}, "'region=VALUE'"),
        ({"partitions": ["region=eu/../.."]}, "not a partition path"),
        ({"as_of": "yesterday"}, "not a time"),
        ({"as_of": "20261399000000000"}, "not a time"),
        ({"as_of": datetime.fromisoformat("2026-03-01")}, "no zone"),
    ],
    ids=str,
)
def test_a_request_that_makes_no_sense_is_refused(table, request_, message):
    with pytest.raises(lw.ConfigError, match=message):
        table.scan(**request_)


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"x" * len(b)])
@pytest.mark.parametrize("which", [0, 1], ids=["base", "log"])
def test_a_damaged_file_is_an_error_that_names_it(table, which, damage):
    file = table.file_slices()[0].files[which]
    path = Path(table.location, file.path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(lw.CorruptTableError, match=file.name):
        table.scan().to_arrow()
