"""Spark reads our tables over s3a, and its `StorageBasedLockProvider` and our lock exclude each other."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest

import lakewright as lw
from lakewright.commit.transaction import Transaction
from lakewright.format import layout
from lakewright.storage import open_storage
from lakewright.storage.base import LEASE_FILE
from tests.s3.server import KEY, SECRET
from tests.spark.judge import REFERENCE, Judge, SparkError, fetch_bundle, fetch_jar
from tests.support.tables import ORDERS, TABLE_TYPES, batch, canonical, order, state

pytestmark = [pytest.mark.spark, pytest.mark.spark_full, pytest.mark.s3]

EXPIRY = timedelta(seconds=60)


@pytest.fixture(scope="module")
def spark(s3_server, tmp_path_factory):
    scratch, classes = tmp_path_factory.mktemp("spark"), tmp_path_factory.mktemp("classes")
    jars = [
        fetch_bundle(REFERENCE),
        fetch_jar("org.apache.hadoop", "hadoop-aws", "3.4.1"),
        fetch_jar("software.amazon.awssdk", "bundle", "2.24.6"),
    ]
    class_path = os.pathsep.join(map(str, [classes, *jars]))
    stand_in = Path(__file__).with_name("S3StorageLockClient.java")
    subprocess.run(["javac", "-proc:none", "-d", classes, "-cp", class_path, stand_in], check=True)
    s3a = {
        "endpoint": s3_server.endpoint,
        "endpoint.region": "us-east-1",
        "path.style.access": "true",
        "access.key": KEY,
        "secret.key": SECRET,
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
    }
    settings = {f"spark.hadoop.fs.s3a.{name}": value for name, value in s3a.items()}
    settings["spark.driver.extraClassPath"] = class_path
    with Judge(scratch, settings=settings, environment=s3_server.environment) as judge:
        yield judge


def create(url, type="merge_on_read", **policy):
    contract = {"key": "id", "ordering": "seq", "partition_by": "region", "delete_marker": "deleted"}
    table = lw.Table.create(url, ORDERS, type=type, **contract, **policy)
    table.upsert(batch(order("a", 1), order("b", 1, region="us")))
    return table


def s3a(table):
    return table.location.replace("s3://", "s3a://")


def assert_both_read(spark, table, *orders):
    expected = canonical(batch(*orders))
    assert canonical(table.scan().to_arrow()) == expected
    assert canonical(spark.read(s3a(table)), table.schema) == expected


@contextmanager
def holding_our_lock(storage):
    lock = storage.table_lock(lw.Clock(), EXPIRY)
    assert lock.acquire(timeout=10)
    try:
        yield json.loads(storage.get(LEASE_FILE))
    finally:
        lock.release()


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_spark_reads_a_table_that_we_wrote_and_maintained(spark, s3, type):
    table = create(s3, type)
    table.upsert(batch(order("a", 2), order("b", 2, region="us", deleted=True), order("c", 2)))
    assert_both_read(spark, table, order("a", 2), order("c", 2))
    table.maintenance.compact()
    table.upsert(batch(order("c", 3, region="in")))
    table.maintenance.clean(retain_commits=1)
    assert_both_read(spark, table, order("a", 2), order("c", 3, region="in"))


def test_sparks_write_waits_for_our_lock(spark, s3):
    table = create(s3)
    history = table.history()
    with ThreadPoolExecutor() as pool:
        with holding_our_lock(open_storage(s3)) as lease:
            assert "lakewright" in lease  # which Hudi's parser must pass over
            writing = pool.submit(spark.write, s3a(table), batch(order("a", 2)))
            deadline = time.monotonic() + 180
            while not spark.log.exists() or spark.log.read_text().count(f"held by {lease['owner']}") < 5:
                assert not writing.done(), writing.exception()
                assert time.monotonic() < deadline
                time.sleep(0.2)
            assert table.history() == history
        writing.result()
    assert_both_read(spark, table, order("a", 2), order("b", 1, region="us"))


def test_we_wait_for_sparks_lock_and_leave_its_file_alone(spark, s3):
    table, storage = create(s3), open_storage(s3)
    history = table.history()
    with ThreadPoolExecutor() as pool:
        with spark.holding_lock(s3a(table)):
            sparks = storage.get_versioned(LEASE_FILE)
            assert json.loads(sparks.content).keys() == {"expired", "validUntil", "owner"}
            writing = pool.submit(table.upsert, batch(order("a", 2)))
            assert not storage.table_lock(lw.Clock(), EXPIRY).acquire(timeout=3)
            assert storage.get_versioned(LEASE_FILE) == sparks
            assert (writing.done(), lw.Table.open(s3).history()) == (False, history)
        writing.result(timeout=30)
    assert state(table) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize("type", TABLE_TYPES)
@pytest.mark.parametrize("metadata_table", [False, True], ids=["listing", "metadata_table"])
def test_spark_writes_while_we_write_and_run_services(spark, s3, type, metadata_table):
    table, seq = create(s3, type, metadata_table=metadata_table), 1
    services = [table.maintenance.compact, partial(table.maintenance.clean, 2), partial(table.maintenance.archive, 3)]
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(spark.write, s3a(table), batch(order("b", 2, region="us"), order("c", 2, region="us")))
        while not writing.done():
            seq += 1
            table.upsert(batch(order("a", seq), order(f"new {seq}", seq)))
            services[seq % 3]()
            assert table.maintenance.health().outside_writer is None
            time.sleep(1)  # Spark asks for the lock once a second, and does not queue
        writing.result()
    history = table.history(archived=True)
    assert any(outer.requested < inner.completed < outer.completed for outer in history for inner in history)
    ours = [order("a", seq), *(order(f"new {each}", each) for each in range(2, seq + 1))]
    assert_both_read(spark, table, *ours, order("b", 2, region="us"), order("c", 2, region="us"))
    if metadata_table:
        by_metadata_table, by_listing = spark.listings(s3a(table))
        assert by_metadata_table == by_listing != []


def test_of_two_writes_to_one_key_sparks_fails_if_ours_completes_first(spark, s3):
    table, theirs = create(s3, metadata_table=True), batch(order("a", 2), order("c", 2))
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(spark.write, s3a(table), theirs)
        while not any(each.state == "inflight" for each in table.history()):
            assert not writing.done(), writing.exception()
            time.sleep(0.1)
        table.upsert(batch(order("a", 3)))
        with pytest.raises(SparkError, match="overlapping writes"):
            writing.result()
    assert_both_read(spark, table, order("a", 3), order("b", 1, region="us"))
    spark.write(s3a(table), theirs)
    assert_both_read(spark, table, order("a", 3), order("b", 1, region="us"), order("c", 2))


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_spark_rolls_back_a_short_write_that_died_with_no_markers(spark, s3, type, monkeypatch):
    table, storage = create(s3, type), open_storage(s3)
    table.upsert(batch(order("a", 2)))
    with monkeypatch.context() as dying:
        dying.setattr("lakewright.commit.committer._READING_SECONDS", 600)
        dying.setattr(Transaction, "complete", lambda *_: 1 / 0)
        dying.setattr(Transaction, "_abort", lambda *_: True)
        with pytest.raises(ZeroDivisionError):
            table.upsert(batch(order("a", 9), order("new", 9, region="us")))
    dead = table.history()[-1].requested

    def its_files():
        return [
            each.name for folder in ("region=eu", "region=us") for each in storage.list(folder) if dead in each.name
        ]

    assert (len(its_files()), storage.list(layout.MARKERS)) == (2, [])
    storage.delete(f"{layout.HEARTBEATS}/{dead}")
    spark.write(s3a(table), batch(order("b", 3, region="us")))
    assert (its_files(), [each for each in table.history() if not each.completed]) == ([], [])
    table.upsert(batch(order("a", 4)))
    assert_both_read(spark, table, order("a", 4), order("b", 3, region="us"))
