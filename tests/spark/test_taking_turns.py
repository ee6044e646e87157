"""Each release of Hudi and we take turns at writes and services, on both types of table, made by either.

`-k "1.0.2 and merge_on_read and by_spark"` picks one of the twelve.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import lakewright as lw
from tests.spark.judge import RELEASES
from tests.spark.sample import full
from tests.spark.scenarios.writing import SparkTable
from tests.spark.turns import Turns, rows
from tests.support.faults import run_and_kill_before_commit
from tests.support.tables import ORDERS, TABLE_TYPES, SteppingClock, batch, canonical

pytestmark = [pytest.mark.spark, pytest.mark.usefixtures("every_base_file_has_a_key_file")]

AT_ONCE = {"hoodie.compact.inline.max.delta.commits": "1", "hoodie.clustering.inline.max.commits": "1"}
COMPACT = AT_ONCE | {"hoodie.compact.inline": "true"}
PLAN_COMPACTION = AT_ONCE | {"hoodie.compact.schedule.inline": "true"}
CLUSTER = AT_ONCE | {"hoodie.clustering.inline": "true"}
CLEAN_AND_ARCHIVE = AT_ONCE | {
    "hoodie.clean.automatic": "true",
    "hoodie.cleaner.commits.retained": "1",
    "hoodie.archive.automatic": "true",
    "hoodie.keep.min.commits": "2",
    "hoodie.keep.max.commits": "3",
    "hoodie.commits.archival.batch": "1",
    "hoodie.metadata.compact.max.delta.commits": "1",
}
STREAMERS_CHECKPOINT = {
    "hoodie.datasource.write.commitmeta.key.prefix": "deltastreamer",
    "deltastreamer.checkpoint.key": "orders,0:42",
}


def writes(turns):
    turns.we_upsert(*rows("ai", 20), *rows("b", 5))
    turns.we_delete(*rows("d", 30), *rows("e", 5))
    turns.spark_upserts(*rows("aij", 25), *rows("c", 5))
    turns.spark_deletes("aj")
    if turns.has_logs:
        assert turns.we_run("compact").slices
    turns.we_upsert(*rows("a", 24), *rows("j", 25), *rows("d", 29))
    assert turns.model.rows.keys() & set("ajd") == {"j"}

    turns.spark_upserts(*rows("d", 5), *rows("bj", 26), options=PLAN_COMPACTION if turns.has_logs else None)
    if turns.has_logs:
        assert turns.we_run("compact", step="execute").slices, "Spark's plan"
    turns.we_delete(*rows("d", 6))
    turns.we_upsert(*rows("d", 7))
    assert "d" in turns.model.rows


def services(turns):
    turns.spark_upserts(*rows("ai", 20), options=STREAMERS_CHECKPOINT)
    turns.spark_deletes("bc")
    turns.we_upsert(*rows("aj", 21), *rows("c", 11))
    if turns.has_logs:
        turns.we_upsert(*rows("a", 22))
        assert turns.we_run("compact_logs").slices
    turns.spark_deletes("a", options=COMPACT if turns.has_logs else None)
    assert ("compact" in turns.operations()) == turns.has_logs
    assert turns.we_run("cluster").slices
    assert turns.we_run("clean", retain_versions=1).files
    assert turns.we_run("archive", keep_commits=2).archived
    active = b"".join(path.read_bytes() for path in turns.timeline.glob("*commit"))
    assert b"orders,0:42" in active, "where Hudi Streamer looks"
    turns.we_upsert(*rows("a", 20), *rows("b", 9), *rows("k", 1))

    turns.spark_deletes("e", options=CLUSTER)
    assert turns.operations()[-1] == "cluster"
    ours = turns.we_upsert(*rows("e", 9), *rows("f", 30))
    for seq in range(31, 37):
        turns.spark_upserts(*rows("f", seq), options=CLEAN_AND_ARCHIVE, statistics=seq == 32)
        if is_archived := ours not in turns.table.history():
            break
    assert is_archived, "Spark has archived the last commit that has our checkpoint"
    assert "clean" in turns.operations(archived=True)
    turns.we_upsert(*rows("a", 20), *rows("e", 9), *rows("b", 10))
    assert turns.model.rows.keys() & set("abe") == {"b"}


def undoing(turns):
    turns.we_delete(*rows("u", 30, "us"))
    turns.spark_overwrites(*rows("u", 2, "us"))
    turns.spark_drops("in")
    turns.we_delete(*rows("u", 3, "us"))
    good = turns.we_upsert(*rows("uv", 4, "us"), *rows("p", 1, "in"))
    saved = turns.saved()

    run_and_kill_before_commit(turns.table, "table.upsert(batch(order('a', 90), order('x', 90)))")
    assert turns.we_run("rollback").rolled_back
    turns.we_run("savepoint")
    turns.spark_deletes("a")
    turns.we_upsert(*rows("b", 20))
    turns.model = saved
    assert turns.we_run("restore", good.requested).discarded
    turns.we_run("release_savepoint", good.requested)

    good, saved = turns.we_upsert(*rows("c", 20)), turns.saved()
    turns.spark_calls("rollback_to_instant", saved, instant_time=turns.we_upsert(*rows("cy", 21)).requested)
    turns.spark_calls("create_savepoint", commit_time=good.requested)
    turns.we_delete(*rows("d", 50))
    turns.we_upsert(*rows("z", 1))
    turns.spark_calls("rollback_to_savepoint", saved, instant_time=good.requested)
    turns.spark_upserts(*rows("a", 40))
    turns.we_delete(*rows("d", 11))
    turns.we_upsert(*rows("d", 12))
    assert not turns.we_run("clean").unexplained, "Hudi 0.15 leaves the logs that it has undone"

    # A day from now, every partition is old but for the one that is written then.
    later = lw.Table.open(turns.location, clock=SteppingClock(datetime.now(UTC) + timedelta(days=1)))
    later.upsert(batch(*rows("a", 40)))
    turns.service = later.maintenance
    turns.model.drop("us")
    turns.model.drop("in")
    assert turns.we_run("expire", "1h").partitions == ("region=in", "region=us")


SAMPLE = {
    ("0.15.0", "merge_on_read", "spark", writes),
    ("1.0.2", "copy_on_write", "us", writes),
    ("1.2.1", "merge_on_read", "spark", services),
}


@pytest.mark.parametrize(
    ("judge", "type", "maker", "story"),
    [
        pytest.param(
            *(case := (release, type, maker, story)),
            id=f"{release}-{type}-by_{maker}-{story.__name__}",
            marks=[] if case in SAMPLE else [full],
        )
        for release in RELEASES
        for type in TABLE_TYPES
        for maker in ("us", "spark")
        for story in (writes, services, undoing)
    ],
    indirect=["judge"],
)
def test_both_agree_after_every_step(judge, type, maker, story, tmp_path):
    turns = Turns(judge, tmp_path, type, maker)
    story(turns)
    turns.assert_sound()


@full
def test_we_change_nothing_while_spark_writes_on_a_local_disk(spark, tmp_path):
    turns = Turns(spark, tmp_path, "merge_on_read", "us")
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(spark.write, turns.location, batch(*rows("a", 20)))
        while all(each.completed for each in turns.table.history()):
            assert not writing.done(), writing.exception()
            time.sleep(0.05)
        with pytest.raises(lw.BusyError, match="without the lock"):
            turns.table.upsert(batch(*rows("a", 30)))
        writing.result()
    turns.model.upsert(*rows("a", 20))
    turns.we_upsert(*rows("b", 30))


@full
@pytest.mark.parametrize("judge", RELEASES, indirect=True)
def test_we_execute_a_plan_for_file_groups_that_have_only_logs_as_flinks_do(judge, tmp_path):
    in_logs = {"hoodie.index.type": "INMEMORY", "hoodie.metadata.enable": "true"}
    theirs = SparkTable(judge, tmp_path / "orders" / "table", in_logs, columns=ORDERS)
    theirs.upsert(*rows("abc", 10))
    theirs.upsert(*rows("a", 20), options=PLAN_COMPACTION)
    theirs.upsert(*rows("b", 20))
    lw.adopt(theirs.path, services_only=True)
    table = lw.Table.open(theirs.path)
    assert [each.base for each in table.file_slices()] == [None]

    assert table.maintenance.compact(step="execute").log_files == 2
    assert canonical(judge.read(theirs.path, "read_optimized"), ORDERS) == canonical(
        batch(*rows("a", 20), *rows("bc", 10))
    )
    assert table.maintenance.clean(retain_versions=1).files == 2
    theirs.upsert(*rows("c", 20))
    assert canonical(judge.read(theirs.path), ORDERS) == canonical(batch(*rows("abc", 20)))
    by_metadata_table, by_listing = judge.listings(theirs.path)
    assert by_metadata_table == by_listing
