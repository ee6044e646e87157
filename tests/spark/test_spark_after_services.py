"""Hudi on Spark reads and then writes a table after each of our services, and we go on after it."""

import os
from datetime import timedelta

import pytest

import lakewright as lw
from tests.spark.judge import SparkError
from tests.spark.sample import full
from tests.spark.shared_table import SharedTable
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import TABLE_TYPES, order

pytestmark = pytest.mark.spark
both_types = pytest.mark.parametrize("type", TABLE_TYPES)
both_rules = pytest.mark.parametrize("rule", ["event_time", "commit_time"])

COMPACT = {"hoodie.compact.inline": "true", "hoodie.compact.inline.max.delta.commits": "1"}
CLEAN = {"hoodie.clean.commits.retained": "1"}
ARCHIVE = CLEAN | {
    "hoodie.keep.min.commits": "2",
    "hoodie.keep.max.commits": "3",
    "hoodie.commits.archival.batch": "1",
    "hoodie.timeline.compaction.batch.size": "2",
}
HISTORY = ".hoodie/timeline/history/*.parquet"
KILL = "import os, signal; kill = lambda: os.kill(os.getpid(), signal.SIGKILL)\n"


def loaded(spark, folder, type="merge_on_read", **settings):
    """Two file groups in one partition, and one in another, all of a month ago."""
    shared = SharedTable(spark, folder, type, **settings)
    shared.write(*(order(key, 10) for key in "abcdest"), order("u", 10, region="us"), handle=shared.long_ago)
    shared.write(*(order(key, 10) for key in "fg"), handle=shared.long_ago)
    return shared


def churn(shared, seq):
    """Updates, a tie, deletes that win and lose, late rows, and a revival. Returns the commits."""
    return [
        shared.write(order("a", seq + 5), order("b", seq + 5, deleted=True), order("c", seq + 2), order("f", seq)),
        shared.write(order("a", seq + 3, "late"), order("c", seq + 2, "tie"), order("d", seq, deleted=True)),
        shared.write(order("b", seq + 1, "late"), order("d", seq + 1, "back"), order("e", 5, deleted=True)),
        shared.write(order("f", seq + 1, deleted=True), order("g", 5, "late")),
    ]


def new_slices(shared, count):
    """Commits that each leave one more version of a file, on either type of table."""
    commits = []
    for _ in range(count):
        commits.append(shared.update("as"))
        shared.maintenance.compact()
    return commits


def test_log_compaction_compaction_savepoint_cleaning_and_restore_in_a_row(spark, tmp_path):
    shared = loaded(spark, tmp_path)
    churn(shared, 20)
    assert shared.maintenance.compact_logs().slices == 2
    shared.take_turns()

    assert shared.maintenance.compact().slices
    shared.assert_both_read("read_optimized")
    saved = shared.take_turns()

    shared.maintenance.savepoint()
    assert shared.call("show_savepoints") == [[saved.requested]]
    shared.take_turns()

    new_slices(shared, 2)
    assert shared.maintenance.clean(retain_commits=1).files
    shared.take_turns()

    assert shared.maintenance.restore(saved.requested).discarded
    shared.note_restored(saved)
    shared.take_turns()
    shared.assert_sound()


def test_clustering_expiry_cleaning_and_archival_in_a_row(spark, tmp_path):
    shared = loaded(spark, tmp_path, "copy_on_write")
    assert shared.maintenance.cluster("status").slices == 3
    shared.take_turns()

    assert shared.maintenance.expire("7d").partitions == ("region=us",)
    shared.note_dropped("us")
    since = shared.take_turns()

    new_slices(shared, 2)
    assert shared.maintenance.clean(retain_commits=3).files
    assert shared.maintenance.archive(keep_commits=2).archived
    assert "replacecommit" not in [each.action for each in shared.table.history()]
    shared.assert_both_read_changes(since)
    shared.take_turns(ARCHIVE)
    shared.assert_sound()


@full
@both_rules
def test_compaction_within_a_budget_and_a_plan_that_spark_executes(spark, tmp_path, rule):
    shared = loaded(spark, tmp_path, merge=rule)
    commits = churn(shared, 20)
    assert shared.maintenance.compact(max_bytes=1).left == 1
    shared.update("ag")
    shared.assert_both_read(as_of=commits[1])
    shared.assert_both_read_changes(commits[-1])
    planned_at = shared.take_turns()

    plan = shared.maintenance.compact(step="schedule").instant
    shared.take_turns()
    assert shared.pending() == ["compaction"]
    shared.call("run_compaction", op="execute")
    assert [each.action for each in shared.table.history() if each.requested == plan.requested] == ["commit"]
    shared.assert_both_read(as_of=planned_at)
    shared.take_turns()
    shared.maintenance.compact()
    shared.assert_both_read("read_optimized")
    shared.assert_sound()


@full
@both_rules
def test_log_compaction_twice_over_and_then_sparks_compaction(spark, tmp_path, rule):
    shared = loaded(spark, tmp_path, merge=rule)
    for seq in (20, 30):
        commits = churn(shared, seq)
        since = shared.update("t")
        shared.update("s")
        bases = shared.files("region=*/*.parquet")
        assert shared.maintenance.compact_logs().slices >= 2
        assert shared.files("region=*/*.parquet") == bases
        shared.assert_both_read(as_of=commits[1])
        shared.assert_both_read_changes(since)
        shared.take_turns()

    shared.write(order("a", 21, "late"), order("c", 40, deleted=True))
    shared.take_turns(COMPACT | CLEAN)
    shared.spark_writes(*shared.newer("s"), options=COMPACT | CLEAN)
    assert not any(each.logs for each in shared.table.file_slices())
    shared.assert_both_read("read_optimized")
    shared.assert_sound()


@full
def test_log_compaction_of_file_groups_that_have_no_base_file(spark, tmp_path):
    shared = loaded(spark, tmp_path, buckets=2, concurrency="non_blocking")
    churn(shared, 20)
    assert shared.maintenance.compact_logs().slices == 2
    shared.take_turns()
    assert shared.maintenance.compact_logs().slices
    shared.take_turns(COMPACT)
    shared.assert_sound()


def test_a_write_beside_a_later_one_that_was_killed(spark, tmp_path):
    shared = loaded(spark, tmp_path)
    dies = once(is_data_file, lambda: run_and_kill_before_commit(shared.table, "table.upsert(batch(order('a', 30)))"))
    shared.write(order("a", 20), handle=lw.Table.open(Intercepted(shared.table.location, dies)))
    assert shared.pending() == ["deltacommit"]
    shared.assert_both_read()


@full
def test_a_killed_log_compaction(spark, tmp_path):
    shared = loaded(spark, tmp_path)
    churn(shared, 20)
    run_and_kill_before_commit(shared.table, "table.maintenance.compact_logs()")
    assert shared.pending() == ["logcompaction"]
    shared.take_turns()
    shared.maintenance.rollback()
    shared.take_turns(COMPACT)
    shared.assert_sound()


@full
@both_types
@pytest.mark.parametrize(("columns", "curve"), [(["status"], "linear"), (["status", "seq"], "hilbert")], ids=str)
def test_clustering(spark, tmp_path, type, columns, curve):
    shared = loaded(spark, tmp_path, type)
    commits = churn(shared, 20)
    shared.update("ag")
    assert shared.maintenance.cluster(columns, order=curve).files_written == 2
    shared.assert_both_read("read_optimized")
    shared.assert_both_read(as_of=commits[1])
    shared.assert_both_read_changes(commits[-1])
    shared.take_turns()

    kept = {each.file_id for each in shared.table.file_slices()}
    shared.take_turns(CLEAN)
    kept |= {each.file_id for each in shared.table.file_slices()}
    assert {path.name.lstrip(".").split("_")[0] for path in shared.data_files()} == kept, "Spark's cleaner took them"
    shared.assert_sound()


@full
@both_types
def test_a_clustering_that_a_write_revoked_and_whose_process_died(spark, tmp_path, type):
    shared = loaded(spark, tmp_path, type)
    revoke_a_clustering_and_kill_it(shared)
    shared.assert_both_read()
    shared.spark_writes(*shared.newer("u", "us"))
    shared.assert_both_read()
    shared.maintenance.rollback()
    shared.take_turns()
    shared.assert_sound()


@full
@both_types
def test_spark_cannot_run_a_revoked_clustering_which_would_lose_the_write(spark, tmp_path, type):
    shared = loaded(spark, tmp_path, type)
    revoke_a_clustering_and_kill_it(shared)
    with pytest.raises(SparkError, match="revocable"):
        shared.call("run_clustering", op="execute")
    shared.assert_both_read()
    shared.maintenance.rollback()
    shared.take_turns()
    shared.assert_sound()


def revoke_a_clustering_and_kill_it(shared):
    orders = [order("a", 20), order("f", 20, deleted=True)]
    write = f"type(table).open(table.location).upsert(batch(*{orders}))"
    run_and_kill_before_commit(
        shared.table, f"{KILL}table.maintenance.cluster(before_commit=lambda: ({write}, kill()))"
    )
    shared.note(*orders)
    assert shared.pending() == ["clustering", "rollback"]


@full
@both_types
@pytest.mark.parametrize(
    "retention", [{"retain_commits": 4}, {"retain_versions": 3}, {"retain": timedelta(days=1)}], ids=lambda r: min(r)
)
def test_cleaning(spark, tmp_path, type, retention):
    shared = loaded(spark, tmp_path, type)
    first = shared.write(order("a", 11), handle=shared.long_ago)
    shared.long_ago.maintenance.compact()
    shared.write(order("a", 12), handle=shared.long_ago)
    shared.long_ago.maintenance.compact()
    commits = new_slices(shared, 4)
    assert shared.maintenance.clean(**retention).files
    shared.assert_both_read(as_of=commits[-2])
    shared.assert_both_read_changes(commits[-2])
    with pytest.raises(SparkError, match="Cleaner cleaned up"):
        shared.sparks_rows(as_of=first.requested)

    before = shared.data_files()
    shared.take_turns(CLEAN)
    assert before - shared.data_files(), "Spark's cleaner goes on from ours"
    shared.maintenance.clean(**retention)
    shared.assert_sound()


@full
def test_a_cleaning_of_side_files_alone(spark, tmp_path):
    shared = loaded(spark, tmp_path)
    for key in "xyz":
        shared.write(order(key, 20, deleted=True))
    report = shared.maintenance.clean(retain_commits=1)
    assert report.instant
    assert report.files == 0
    for _ in range(2):
        shared.take_turns(COMPACT | ARCHIVE)
    assert report.instant.requested < shared.table.history()[0].requested, "Spark has archived it"
    shared.assert_sound()


@full
def test_spark_finishes_a_cleaning_that_was_killed(spark, tmp_path):
    shared = loaded(spark, tmp_path)
    new_slices(shared, 3)
    run_and_kill_before_commit(shared.table, "table.maintenance.clean(retain_commits=1)")
    assert shared.pending() == ["clean"]
    shared.take_turns(CLEAN | {"hoodie.clean.multiple.enabled": "true"})
    shared.assert_sound()


@full
@both_types
def test_spark_finishes_a_rollback_that_was_killed(spark, tmp_path, type):
    shared = loaded(spark, tmp_path, type)
    run_and_kill_before_commit(shared.table, "table.upsert(batch(order('a', 90), order('x', 90)))")
    run_and_kill_before_commit(shared.table, "table.maintenance.rollback()")
    assert shared.pending() == ["rollback"]
    for heartbeat in shared.files(".hoodie/.heartbeat/*"):
        os.utime(heartbeat, (0, 0))  # Spark would wait ten minutes
    shared.take_turns()
    shared.assert_sound()


@full
@both_types
def test_archival_by_each_engine_in_turn(spark, tmp_path, type):
    shared = loaded(spark, tmp_path, type)
    shared.write(order("u", 20, region="us"), order("g", 20, deleted=True))
    shared.maintenance.compact()
    since = shared.write(order("u", 30, region="us"))
    shared.write(order("f", 30), order("b", 30, deleted=True))
    merged = 0
    for _ in range(12):
        last = shared.update("ac")
        merged += shared.maintenance.archive(keep_commits=2).history_files_merged
    assert merged
    assert since.requested < shared.table.history()[0].requested
    assert any(each.logs for each in shared.table.file_slices()) == (type == "merge_on_read")
    shared.assert_both_read(as_of=last)
    shared.assert_both_read_changes(since)

    for _ in ("our digest meets Spark's archival", "and Spark's archival our next one"):
        history, files = shared.files(HISTORY), shared.data_files()
        for options in (ARCHIVE | COMPACT, ARCHIVE, ARCHIVE | COMPACT):
            shared.take_turns(options)
        assert shared.files(HISTORY) - history
        assert files - shared.data_files()
        shared.assert_sound()

        new_slices(shared, 2)
        shared.update("u", "us")
        assert shared.maintenance.clean(retain_commits=2).files
        assert shared.maintenance.archive(keep_commits=2).archived
        shared.assert_sound()
    times = [each.requested for each in shared.table.history(archived=True)]
    assert since.requested in times
    assert len(times) == len(set(times))


@full
@both_types
def test_spark_clusters_and_archives_what_our_digest_knew(spark, tmp_path, type):
    shared = loaded(spark, tmp_path, type)
    churn(shared, 20)
    assert shared.maintenance.archive(keep_commits=2).archived
    shared.call("run_clustering", {"hoodie.clustering.inline.max.commits": "1"})
    assert shared.table.history()[-1].action == "replacecommit"
    for _ in range(4):
        shared.spark_writes(*shared.newer("as"), options=ARCHIVE | COMPACT)
        shared.assert_we_read()
    assert "replacecommit" not in [each.action for each in shared.table.history()]
    shared.take_turns()
    shared.maintenance.archive(keep_commits=1)
    shared.assert_sound()


@full
@both_types
def test_expiry_and_then_spark_fills_the_partition_again(spark, tmp_path, type):
    shared = loaded(spark, tmp_path, type)
    before = shared.update("a")
    assert shared.maintenance.expire("7d").partitions == ("region=us",)
    shared.note_dropped("us")
    shared.assert_both_read(as_of=before)
    shared.take_turns()
    assert shared.maintenance.clean(retain_commits=1).files
    assert not shared.files("region=us")
    shared.spark_writes(order("u", 1, region="us"), order("v", 1, region="us"))
    assert shared.maintenance.expire("7d").partitions == ()
    shared.update("u", "us")
    shared.assert_sound()


@full
@both_types
def test_sparks_cleaner_spares_our_savepoint_and_spark_restores_it(spark, tmp_path, type):
    shared = loaded(spark, tmp_path, type)
    new_slices(shared, 2)
    saved = churn(shared, 200)[-1]
    needed = {file.name for each in shared.table.file_slices() for file in each.files}
    shared.maintenance.savepoint(comment="before the change")
    assert shared.call("show_savepoints") == [[saved.requested]]

    shared.write(order("a", 300, deleted=True), order("x", 300, region="in"))
    before = shared.data_files()
    for _ in range(3):
        shared.take_turns(COMPACT | ARCHIVE)
    assert before - shared.data_files()
    assert needed <= {path.name for path in shared.data_files()}

    shared.call("rollback_to_savepoint", instant_time=saved.requested)
    shared.note_restored(saved)
    shared.assert_we_read()
    shared.write(order("a", 250, "the delete at 300 never was"))
    shared.take_turns()
    shared.assert_sound()


@full
@both_types
def test_we_spare_and_restore_sparks_savepoint(spark, tmp_path, type):
    shared = loaded(spark, tmp_path, type)
    saved = shared.take_turns()
    shared.call("create_savepoint", commit_time=saved.requested)
    assert [each.commit for each in shared.maintenance.savepoints()] == [saved.requested]
    new_slices(shared, 3)
    assert shared.maintenance.clean(retain_commits=1).files
    shared.maintenance.restore(saved.requested)
    shared.note_restored(saved)
    shared.maintenance.release_savepoint(saved.requested)
    assert shared.call("show_savepoints") == []
    shared.take_turns(ARCHIVE)
    shared.assert_sound()


@full
@both_types
@pytest.mark.parametrize("where", ["active", "archived"])
def test_restore(spark, tmp_path, type, where):
    shared = loaded(spark, tmp_path, type)
    earlier, *_, target = churn(shared, 20)
    shared.write(order("a", 50, deleted=True), order("x", 50, region="in"))
    shared.take_turns()
    new_slices(shared, 2)
    shared.maintenance.cluster("status")
    if where == "archived":
        shared.maintenance.archive(keep_commits=2)
        assert target.requested < shared.table.history()[0].requested

    shared.maintenance.restore(target.requested)
    shared.note_restored(target)
    shared.assert_both_read(as_of=earlier)
    shared.write(order("a", 40, "the delete at 50 never was"))
    shared.assert_both_read_changes(target)
    for _ in range(2):
        shared.take_turns(COMPACT | ARCHIVE)
    # Spark archives what surrounds a restore, and leaves the restore itself.
    assert shared.table.history()[0].action == "restore"
    new_slices(shared, 2)
    shared.maintenance.archive(keep_commits=2)
    assert "restore" not in [each.action for each in shared.table.history()]
    shared.take_turns(ARCHIVE)
    shared.assert_sound()


@full
@both_types
@pytest.mark.parametrize(("folder", "deletes"), [(".hoodie/timeline/", 4), ("region=", 2)], ids=["commits", "files"])
def test_a_restore_that_was_killed_half_way(spark, tmp_path, type, folder, deletes):
    shared = loaded(spark, tmp_path, type)
    target, *later = churn(shared, 20)
    statement = f"""{KILL}
import itertools
from tests.support.faults import Intercepted
count = itertools.count(1)
def after(method, path):
    if method == "delete" and path.startswith({folder!r}) and next(count) == {deletes}:
        kill()
type(table).open(Intercepted(table.location, after=after)).maintenance.restore({target.requested!r})
"""
    run_and_kill_before_commit(shared.table, statement)
    assert shared.pending() == ["restore"]
    shared.note_restored(target)
    shared.assert_we_read()
    assert shared.sparks_rows() == shared.expected(later[0] if "timeline" in folder else target), "a whole commit"

    shared.maintenance.rollback()
    shared.take_turns()
    shared.assert_sound()
