"""The release of Hudi that goes with table version 6 or 8 reads what our rules, writers and services leave."""

import random

import pyarrow as pa
import pytest

import lakewright as lw
from tests.format.test_older_versions import plan_as_spark_for_a_dead_log
from tests.spark.judge import RELEASES
from tests.spark.sample import full
from tests.spark.shared_table import SharedTable
from tests.spark.test_spark_after_services import churn, loaded
from tests.spark.test_spark_reads_ours import ORDERINGS
from tests.support.faults import Intercepted, Killed, dying_at, is_commit_point, is_data_file
from tests.support.model import RULES, ModelledTable, play, spelt
from tests.support.tables import batch, canonical, order

pytestmark = [pytest.mark.spark, full, pytest.mark.parametrize("judge", ["0.15.0", "1.0.2"], indirect=True)]


@pytest.fixture
def version(judge):
    return RELEASES[judge.release].table_version


@pytest.mark.parametrize(("rule", "layout"), [*((rule, "table") for rule in RULES), ("event_time", "buckets")])
def test_random_histories(judge, version, tmp_path, rule, layout):
    model, rng = ModelledTable(tmp_path / "t", rule, "merge_on_read", layout, version), random.Random(rule + layout)
    for step in range(1, 31):
        play(model, rng, step // 2)
        if step % 10 == 0:
            assert spelt(judge.read(model.table.location)) == model.expected()


@pytest.mark.parametrize("kind", ["int", "double", "text", "date", "timestamp"])
def test_logged_deletes_late_rows_and_revivals_for_each_ordering_type(judge, version, tmp_path, kind):
    stored, earlier, later, latest = range(4)

    def rows(ids, age):
        return pa.table({"id": ids, "at": ORDERINGS[kind][0].take([age] * len(ids))})

    settings = {"key": "id", "ordering": "at", "type": "merge_on_read", "version": version}
    table = lw.Table.create(tmp_path / "t", rows([1], stored).schema, **settings)
    table.bulk_insert(rows([1, 2, 3, 4, 5, 6, 7], stored))
    table.upsert(rows([1, 5], earlier))
    table.upsert(rows([6], later))
    table.delete(rows([2, 3, 6], later))
    table.delete(pa.table({"id": [4, 7]}))
    table.upsert(rows([3, 5, 7], latest))
    expected = pa.concat_tables([rows([1], stored), rows([3, 5, 7], latest)])
    assert canonical(judge.read(table.location), table.schema) == canonical(expected, table.schema)


@pytest.mark.parametrize("rule", ["event_time", "commit_time"])
def test_time_travel_changes_and_joined_logs_around_a_pending_compaction(judge, version, tmp_path, rule):
    shared = loaded(judge, tmp_path, merge=rule, version=version)
    commits = churn(shared, 20)
    shared.assert_both_read(as_of=commits[1])
    assert shared.maintenance.compact_logs().slices == 2
    shared.assert_both_read()
    shared.maintenance.compact(step="schedule")
    since = shared.update("t")
    shared.update("ag")
    shared.assert_both_read()
    shared.call("run_compaction", op="run")
    assert shared.pending() == []
    shared.assert_both_read()
    expected = shared.expected(since=since)
    start = {"hoodie.datasource.read.begin.instanttime": str(int(since.completed) + 1)}
    assert shared.sparks_rows(view="incremental", options=start) == expected


def test_spark_rolls_back_our_dead_write_and_we_go_on(judge, version, tmp_path):
    shared = loaded(judge, tmp_path, version=version)
    shared.update("a")
    with pytest.raises(Killed):
        dying_at(shared.table, is_commit_point).upsert(batch(order("a", 999), order("new", 999)))
    shared.assert_both_read()
    for heartbeat in shared.files(".hoodie/.heartbeat/*"):
        heartbeat.unlink()
    shared.spark_writes(*shared.newer("s"))
    assert shared.pending() == []
    shared.update("a")
    shared.assert_both_read()
    shared.maintenance.clean()
    shared.maintenance.compact()
    shared.assert_both_read("read_optimized")


def test_logs_follow_a_rewrite_that_overtook_a_plan_of_version_6(judge, tmp_path):
    shared = SharedTable(judge, tmp_path, version=6)
    shared.update("ab")
    plan_as_spark_for_a_dead_log(shared.table)
    shared.update("a")
    shared.update("b")
    shared.assert_both_read()
    shared.maintenance.compact()
    shared.assert_both_read()


def test_spark_runs_the_compaction_that_it_planned_in_the_middle_of_our_write(judge, version, tmp_path):
    shared = SharedTable(judge, tmp_path, version=version, outside_writers="take_turns")
    shared.update("ab")
    shared.update("a")
    soon = {"hoodie.compact.inline.max.delta.commits": "1"}
    written = []

    def after(method, path):
        if written == [True]:
            written.append(shared.call("run_compaction", soon, op="schedule"))
        elif is_data_file(method, path) and not written:
            written.append(True)

    shared.write(*shared.newer("b"), handle=lw.Table.open(Intercepted(shared.location, after=after)))
    assert shared.pending() == ["compaction"]
    shared.call("run_compaction", op="run")
    assert shared.pending() == []
    shared.assert_both_read()
