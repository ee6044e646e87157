"""Hudi 0.15.0 reads and extends our archive of version 6, and later releases upgrade it."""

from pathlib import Path

import pytest

from lakewright.commit.properties_file import update_properties
from lakewright.storage import LocalStorage
from tests.spark.judge import RELEASES
from tests.spark.sample import full
from tests.spark.shared_table import SharedTable
from tests.support.tables import TABLE_TYPES, order

pytestmark = [pytest.mark.spark, full]

ARCHIVE = {
    "hoodie.cleaner.commits.retained": "1",
    "hoodie.keep.min.commits": "2",
    "hoodie.keep.max.commits": "3",
    "hoodie.commits.archival.batch": "1",
}
MERGE_ARCHIVE = {"hoodie.archive.merge.enable": "true", "hoodie.archive.merge.files.batch.size": "2"}
COMPACT = {"hoodie.compact.inline": "true", "hoodie.compact.inline.max.delta.commits": "1"}
on_old_spark = pytest.mark.parametrize("judge", ["0.15.0"], indirect=True)


def with_every_action_archived(spark, folder, type):
    shared = SharedTable(spark, folder, type, version=6)
    maintenance = shared.maintenance
    kept = shared.write(*(order(key, 10) for key in "abst"), order("u", 10, region="us"))
    shared.update("c")
    maintenance.restore(kept.requested)
    shared.note_restored(kept)
    for _ in range(2):
        shared.update("ad")
    maintenance.compact_logs()
    maintenance.compact()
    maintenance.cluster("status")
    shared.update("b")
    maintenance.clean(retain_commits=1)
    merged = 0
    for _ in range(11):
        shared.update("a")
        merged += maintenance.archive(keep_commits=2).history_files_merged
    assert merged
    return shared


def archived_commits(shared):
    active = shared.table.history()
    return [each for each in shared.table.history(summaries=True, archived=True) if each not in active and each.summary]


def assert_spark_lists_the_archive(shared, name):
    shared.spark.sql(f"CREATE TABLE IF NOT EXISTS {name} USING hudi LOCATION '{shared.location}'")
    span = "limit => 1000, start_ts => '20000101000000000', end_ts => '99990101000000000'"
    listed = shared.spark.sql(f"CALL show_archived_commits(table => '{name}', {span})")
    expected = [[each.requested, str(each.summary.bytes_written)] for each in archived_commits(shared)]
    assert sorted([row[0], row[2]] for row in listed) == expected


@on_old_spark
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_each_engine_archives_in_turn(judge, tmp_path, type):
    shared = with_every_action_archived(judge, tmp_path, type)
    shared.assert_both_read()
    assert_spark_lists_the_archive(shared, type)

    files = shared.files(".hoodie/archived/.commits_*")
    for options in (ARCHIVE | COMPACT, ARCHIVE | COMPACT | MERGE_ARCHIVE):
        shared.take_turns(options)
    assert files.isdisjoint(shared.files(".hoodie/archived/.commits_*")), "Spark has merged ours into its own"
    shared.update("a")
    assert shared.maintenance.archive(keep_commits=1).archived
    assert_spark_lists_the_archive(shared, type)
    shared.assert_sound()


@on_old_spark
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_restore_to_a_commit_that_spark_archived(judge, tmp_path, type):
    shared = SharedTable(judge, tmp_path, type, version=6)
    shared.write(*(order(key, 10) for key in "abst"))
    keep_files = ARCHIVE | {"hoodie.clean.automatic": "false"}
    shared.spark_writes(*shared.newer("a"), options=keep_files | COMPACT)
    target = shared.spark_writes(*shared.newer("b"), options=keep_files | COMPACT)
    for _ in range(3):
        shared.update("a")
    shared.spark_writes(*shared.newer("ab"), options=keep_files | COMPACT)
    assert target in archived_commits(shared)

    shared.maintenance.restore(target.requested)

    shared.note_restored(target)
    shared.take_turns(ARCHIVE | COMPACT)
    shared.assert_sound()


@pytest.mark.parametrize("judge", ["1.0.2", "1.2.1"], indirect=True)
def test_an_upgrade_keeps_the_archive(judge, tmp_path):
    version = RELEASES[judge.release].table_version
    shared = with_every_action_archived(judge, tmp_path, "merge_on_read")
    shared.maintenance.compact()  # or the upgrade does, and Spark's write conflicts with that
    before = [(each.requested, each.summary) for each in archived_commits(shared)]
    upgrade = {"hoodie.write.auto.upgrade": "true", "hoodie.write.table.version": str(version)}
    update_properties(LocalStorage(Path(shared.location)), upgrade)

    shared.spark_writes(*shared.newer("a"), options=upgrade)

    assert shared.files(".hoodie/timeline/history/*.parquet")
    assert [(each.requested, each.summary) for each in archived_commits(shared)][: len(before)] == before
    shared.take_turns()
    shared.assert_both_read()
