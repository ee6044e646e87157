import os
import random
import tempfile
import threading
from datetime import datetime, timedelta, timezone

import duckdb
import pandas as pd
import polars as pl
import psutil
import pyarrow.compute as pc
import pytest

import lakewright as lw
from lakewright.read import scan as scanning
from tests.support.tables import ORDERS, TABLE_TYPES, SteppingClock, batch, create_orders, order, state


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


def test_a_scan_streams_counts_and_feeds_duckdb_polars_and_pandas(table):
    scan = table.scan()
    assert scan.count() == scan.to_reader().read_all().num_rows == 3
    assert duckdb.connect().sql("SELECT sum(seq) FROM scan").fetchall() == [(4,)]
    assert pl.DataFrame(scan)["seq"].sum() == pd.DataFrame.from_arrow(scan)["seq"].sum() == 4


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
        ({"where": "status = paid"}, "'single quotes'"),
        ({"where": "seq = 'one'"}, "'seq', which is int64"),
        ({"where": "true; SELECT 2"}, "one condition and nothing more"),
        ({"where": "id IN (SELECT * FROM 'secrets.csv')"}, "cannot apply"),
        ({"where": "seq >"}, "not SQL"),
        ({"where": pc.field("nope") == 1}, "does not fit the table"),
        ({"where": pc.field("seq") == "one"}, "does not fit the table"),
        ({"as_of": "1701011200123"}, "not a time"),
        ({"columns": 5}, "named by text"),
        ({"where": "seq < 'inf'"}, "a value of that type"),
        ({"where": "seq = CAST(29.7 AS INT)"}, "cannot apply"),
        ({"where": pc.field(5) == "a"}, "by its position"),
        ({"where": 1}, "must be a pyarrow expression"),
        ({"as_of": datetime.fromisoformat("2026-03-01")}, "no zone"),
    ],
    ids=str,
)
def test_a_request_that_makes_no_sense_is_refused(table, request_, message):
    with pytest.raises(lw.ConfigError, match=message):
        table.scan(**request_)


def test_a_read_that_is_dropped_or_closed_holds_no_file_and_no_thread(tmp_path):
    def held():
        files = [file.path for file in psutil.Process().open_files() if str(tmp_path) in file.path]
        return files, [thread for thread in threading.enumerate() if thread.name.startswith("lakewright_")]

    table = create_orders(tmp_path)
    table.upsert(batch(*(order(name, 1, os.urandom(2**17).hex(), name) for name in "abcdef")))
    table.upsert(batch(*(order(name, 2, region=name) for name in "abcdef")))
    reader = table.scan().to_reader()
    reader.read_next_batch()
    assert held()[1]
    del reader
    assert held() == ([], [])

    with table.scan() as scan:
        reader = scan.to_reader()
        reader.read_next_batch()
    assert held() == ([], [])
    with pytest.raises(lw.ConfigError, match="closed"):
        reader.read_all()


@pytest.mark.slow
@pytest.mark.parametrize("merge", ["event_time", "commit_time"])
def test_logs_beyond_the_memory_budget_merge_and_compact_to_the_same_rows(tmp_path, merge, monkeypatch):
    table = create_orders(tmp_path, merge=merge)
    table.bulk_insert(batch(*(order(f"k{n}", 5) for n in range(600))))
    for step, seq in ((2, 7), (3, 6), (5, 8)):
        table.upsert(batch(*(order(f"k{n}", seq, deleted=step == 5) for n in range(0, 600, step))))
    expected = state(table)
    small = lw.Table.open(table.location, memory_budget="4kB")
    assert state(small) == expected

    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "no such folder"))
        with pytest.raises(lw.StorageError, match="Cannot set rows aside"):
            small.scan().count()
    small.maintenance.compact()
    assert state(table, view="read_optimized") == expected


def test_small_slices_read_in_runs_beside_large_ones_give_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "_SMALL_BYTES", 30_000)
    monkeypatch.setattr(scanning, "_FILES_PER_RUN", 24)
    noise, table = random.Random(1), create_orders(tmp_path)
    large = [order(f"large {n}", 1, noise.randbytes(50_000).hex(), f"large {n}") for n in range(3)]
    table.bulk_insert(batch(*large, *(order(str(n), 1, region=str(n)) for n in range(40))))
    table.upsert(batch(*(order(str(n), 2, region=str(n), deleted=n < 14) for n in range(30))))

    kept = [(row["id"], 1) for row in large] + [(str(n), 1 + (n < 30)) for n in range(14, 40)]
    assert state(table) == sorted(kept, key=repr)


@pytest.mark.parametrize("version", [6, 9])
@pytest.mark.parametrize("memory_budget", [2**16, 2**28], ids=["one by one", "together"])
def test_a_key_in_several_small_slices_takes_only_the_changes_of_its_own(tmp_path, version, memory_budget):
    table = create_orders(tmp_path, key_scope="partition", version=version, memory_budget=memory_budget)
    table.upsert(batch(*(order(id, 1, "x" * 2000, region) for id in "ab" for region in ("eu", "us", "in", "cn"))))
    table.upsert(batch(order("a", 5, region="eu"), order("a", 2, region="us", deleted=True)))
    table.upsert(batch(order("a", 3, region="in"), order("b", 4, region="eu"), order("b", 2, region="in")))

    columns, of_a = ["_hoodie_record_key", "region", "seq"], [("a", "cn", 1), ("a", "eu", 5), ("a", "in", 3)]
    assert state(table, columns) == [*of_a, ("b", "cn", 1), ("b", "eu", 4), ("b", "in", 2), ("b", "us", 1)]
    assert state(table, columns, where="_hoodie_record_key = 'a'") == of_a
    assert state(table, columns, where="seq = 1") == [("a", "cn", 1), ("b", "cn", 1), ("b", "us", 1)]
