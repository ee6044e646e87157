"""Spark reads what overlapping and killed writers leave, and writes after them."""

from pathlib import Path

import pytest

import lakewright as lw
from lakewright.format.file_names import DataFileName
from tests.spark.sample import full, sampling
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import TABLE_TYPES, batch, canonical, create_orders, order

pytestmark = pytest.mark.spark
both_rules = pytest.mark.parametrize("rule", ["event_time", "commit_time"])


def interrupted(table, meanwhile):
    """The table, for a write that has its instant and runs `meanwhile` before its first data file."""
    return lw.Table.open(Intercepted(table.location, once(is_data_file, meanwhile)))


def assert_both_read(spark, table, *orders):
    expected = canonical(batch(*orders))
    assert canonical(table.scan().to_arrow()) == expected
    assert canonical(spark.read(table.location), table.schema) == expected


def assert_last_two_overlapped(table):
    earlier, later = sorted(table.history(), key=lambda instant: instant.requested)[-2:]
    assert earlier.requested < later.requested < later.completed < earlier.completed


def data_files(table):
    paths = (path for path in Path(table.location).glob("region=*/*") if path.suffix != ".crc")
    return [path for path in paths if DataFileName.parse(path.name)]


def groups_on_disk(table):
    return {(path.parent.name, DataFileName.parse(path.name).file_id) for path in data_files(table)}


def create_non_blocking(folder, rule):
    ordering = "seq" if rule == "event_time" else None
    return create_orders(folder, concurrency="non_blocking", buckets=2, merge=rule, ordering=ordering)


def orders(keys, seq, status="open"):
    return [order(key, seq, status) for key in keys]


@sampling("type", TABLE_TYPES, "merge_on_read")
def test_optimistic_commits_that_complete_out_of_order(spark, tmp_path, type):
    table = create_orders(tmp_path, type)
    table.upsert(batch(*orders("ab", 1), order("c", 1, region="us"), order("d", 1, region="us")))
    quick = batch(order("c", 2, region="us"), order("d", 2, region="us", deleted=True), order("e", 2, region="in"))
    interrupted(table, lambda: table.upsert(quick)).upsert(batch(order("a", 2), order("f", 2)))
    assert_last_two_overlapped(table)
    assert_both_read(
        spark, table, *orders("af", 2), order("b", 1), order("c", 2, region="us"), order("e", 2, region="in")
    )


@full
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_spark_writes_after_commits_that_completed_out_of_order(spark, tmp_path, type):
    def both(seq):
        return order("a", seq), order("b", seq, region="us")

    table = create_orders(tmp_path, type)
    table.upsert(batch(*both(1)))
    interrupted(table, lambda: table.upsert(batch(both(2)[1]))).upsert(batch(both(2)[0]))
    assert_last_two_overlapped(table)
    spark.write(table.location, batch(*both(3)))
    assert_both_read(spark, table, *both(3))


@sampling("rule", ["event_time", "commit_time"], "event_time")
def test_two_writers_make_one_group_of_logs_and_the_later_request_wins_a_tie(spark, tmp_path, rule):
    table = create_non_blocking(tmp_path, rule)
    quick = batch(order("a", 5, "quick"), order("b", 4, "quick"), order("c", 6, "quick"), order("d", 5, "quick"))
    interrupted(table, lambda: table.upsert(quick)).upsert(batch(*orders("abce", 5, "slow")))
    assert_last_two_overlapped(table)
    assert (len(groups_on_disk(table)), [path for path in data_files(table) if path.suffix == ".parquet"]) == (2, [])

    b = order("b", 5, "slow") if rule == "event_time" else order("b", 4, "quick")
    expected = [*orders("ad", 5, "quick"), b, order("c", 6, "quick"), order("e", 5, "slow")]
    assert_both_read(spark, table, *expected)
    table.maintenance.compact()
    assert_both_read(spark, table, *expected)


@full
@both_rules
@pytest.mark.parametrize("deleter", ["slow", "quick"])
def test_a_delete_beside_another_writer(spark, tmp_path, rule, deleter):
    table = create_non_blocking(tmp_path, rule)
    table.upsert(batch(*orders("abcd", 1)))
    deletes, updates = batch(order("a", 2, deleted=True), order("b", 1, deleted=True)), batch(*orders("cd", 2))
    slow, quick = (deletes, updates) if deleter == "slow" else (updates, deletes)
    interrupted(table, lambda: table.upsert(quick)).upsert(slow)
    assert_last_two_overlapped(table)
    assert_both_read(spark, table, *orders("cd", 2))

    # A slow delete begins again, and a quick one was requested later: by commit time either comes last.
    deletes, updates = batch(order("c", 3, deleted=True)), batch(order("c", 4))
    slow, quick = (deletes, updates) if deleter == "slow" else (updates, deletes)
    interrupted(table, lambda: table.upsert(quick)).upsert(slow)
    survivor = [] if rule == "commit_time" else [order("c", 4)]
    assert_both_read(spark, table, *survivor, order("d", 2))


@full
@both_rules
def test_a_log_begun_before_a_compaction_joins_the_slice_that_it_made(spark, tmp_path, rule):
    table = create_non_blocking(tmp_path, rule)
    table.upsert(batch(*orders("abcd", 1)))
    slow = batch(order("a", 2), order("b", 1, "tie"), order("c", 2, deleted=True), order("e", 2))
    interrupted(table, table.maintenance.compact).upsert(slow)
    assert_last_two_overlapped(table)
    expected = [*orders("ae", 2), order("b", 1, "tie")]
    assert_both_read(spark, table, *expected, order("d", 1))

    table.upsert(batch(order("d", 2)))
    table.upsert(batch(order("d", 3)))
    before = len(data_files(table))
    table.maintenance.clean(retain_commits=1)
    assert len(data_files(table)) < before
    assert_both_read(spark, table, *expected, order("d", 3))

    spark.write(table.location, batch(order("d", 4)))
    assert_both_read(spark, table, *expected, order("d", 4))


@full
@both_rules
def test_spark_upserts_into_our_groups_of_logs_and_we_into_its(spark, tmp_path, rule):
    table = create_non_blocking(tmp_path, rule)
    interrupted(table, lambda: table.upsert(batch(*orders("ab", 1)))).upsert(batch(*orders("cd", 1)))
    ours = groups_on_disk(table)
    spark.write(table.location, batch(*orders("abe", 2), order("f", 2, region="us")))
    groups = groups_on_disk(table)
    assert [partition for partition, _ in groups - ours] == ["region=us"]
    assert_both_read(spark, table, *orders("abe", 2), *orders("cd", 1), order("f", 2, region="us"))

    table.upsert(batch(order("a", 3), order("e", 3, deleted=True), order("f", 3, region="us")))
    assert groups_on_disk(table) == groups
    table.maintenance.compact()
    assert_both_read(spark, table, order("a", 3), order("b", 2), *orders("cd", 1), order("f", 3, region="us"))


@full
@both_rules
def test_writes_after_an_overwrite_of_shared_groups(spark, tmp_path, rule):
    table = create_non_blocking(tmp_path, rule)
    table.upsert(batch(order("a", 5), *orders("bcd", 1)))
    table.insert_overwrite(batch(order("a", 1)))
    assert_both_read(spark, table, order("a", 1))

    # "b" and "d" are of the bucket that the overwrite left empty.
    interrupted(table, lambda: table.upsert(batch(*orders("bc", 2)))).upsert(batch(*orders("ad", 2)))
    assert_last_two_overlapped(table)
    assert_both_read(spark, table, *orders("abcd", 2))

    groups = groups_on_disk(table)
    spark.write(table.location, batch(*orders("abef", 3)))
    assert groups_on_disk(table) == groups
    assert_both_read(spark, table, *orders("abef", 3), *orders("cd", 2))
    table.upsert(batch(*orders("ef", 4)))
    table.maintenance.compact()
    table.maintenance.clean(retain_commits=1)
    assert_both_read(spark, table, *orders("ab", 3), *orders("cd", 2), *orders("ef", 4))


@full
@pytest.mark.parametrize("operation", ["insert_overwrite", "delete_partitions"])
def test_spark_fills_a_bucket_that_we_emptied(spark, tmp_path, operation):
    table = create_non_blocking(tmp_path, "event_time")
    table.upsert(batch(*orders("ab", 1)))
    kept = [order("a", 2)] if operation == "insert_overwrite" else []
    getattr(table, operation)(batch(*kept) if kept else ["region=eu"])
    spark.write(table.location, batch(order("b", 3)))
    assert_both_read(spark, table, *kept, order("b", 3))


@full
def test_a_killed_compaction_that_a_second_attempt_finished(spark, tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(*orders("abc", 1)))
    table.upsert(batch(order("a", 2)))
    run_and_kill_before_commit(table, "table.maintenance.compact()")
    killed = table.history()[-1].requested
    assert_both_read(spark, table, order("a", 2), *orders("bc", 1))

    table.maintenance.compact()
    assert [path.name.split("_")[1] for path in data_files(table) if killed in path.name] == ["1-0-0"]
    assert_both_read(spark, table, order("a", 2), *orders("bc", 1))
    spark.write(table.location, batch(*orders("bd", 3)))
    table.upsert(batch(order("d", 4)))
    assert_both_read(spark, table, order("a", 2), order("b", 3), order("c", 1), order("d", 4))


@full
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_killed_write_that_we_rolled_back(spark, tmp_path, type):
    table = create_orders(tmp_path, type)
    table.upsert(batch(*orders("ab", 1)))
    run_and_kill_before_commit(
        table, "table.upsert(batch(order('a', 9), order('b', 9, deleted=True), order('c', 9, region='us')))"
    )
    assert_both_read(spark, table, *orders("ab", 1))

    table.maintenance.rollback()
    assert [(each.action, each.state) for each in table.history()[1:]] == [("rollback", "completed")]
    assert_both_read(spark, table, *orders("ab", 1))
    spark.write(table.location, batch(order("a", 2), order("c", 2, region="us")))
    assert_both_read(spark, table, order("a", 2), order("b", 1), order("c", 2, region="us"))
