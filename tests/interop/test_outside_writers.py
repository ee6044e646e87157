"""Beside another engine: what we refuse without a shared lock, and what of its work we leave alone."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.format import records
from lakewright.format.dialects import DIALECTS
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import open_storage
from tests.support.faults import Intercepted, is_data_file, once
from tests.support.foreign import properties_of
from tests.support.outsider import Outsider, disown
from tests.support.tables import batch, create_orders, files_in, order, state

STREAMER, SINK = "deltastreamer.checkpoint.key", "_hudi_streaming_sink_checkpoint"


def shared(folder, **settings):
    """Two file groups with a log each, in each of two partitions. The last commit is theirs."""
    table = create_orders(folder, small_file_limit=0, **settings)
    rows = [(key, region) for keys, region in (("ab", "eu"), ("uv", "us")) for key in keys]
    for some in (rows[::2], rows[1::2]):
        table.upsert(batch(*(order(key, 1, region=region) for key, region in some)))
    they = Outsider(table)
    they.upsert(*(order(key, 2, region=region) for key, region in rows))
    return table, they


def taking_turns(table):
    return lw.Table.open(table.location, outside_writers="take_turns")


def mark_as_flinks(table):
    Path(table.location, ".hoodie/.aux").mkdir()
    Path(table.location, ".hoodie/.aux/view_storage_conf.properties").touch()


def extra_of_active_commits(table):
    timeline = Snapshot.load(open_storage(table.location)).timeline
    return [timeline.metadata(commit).external_checkpoints for commit in timeline.commits.values()]


def test_nothing_is_changed_while_a_writer_without_the_lock_is_at_work(tmp_path):
    table, they = shared(tmp_path, type="copy_on_write")
    began, before, service = (
        they.begin(groups=[("region=in", "x")], action="commit"),
        files_in(table),
        table.maintenance,
    )
    for work in (
        lambda: table.upsert(batch(order("a", 3))),
        service.cluster,
        lambda: service.clean(retain_versions=1),
        lambda: service.archive(keep_commits=1),
        lambda: service.restore(table.history()[0].requested),
    ):
        with pytest.raises(lw.BusyError, match=f"{began}, without the lock.*outside_writers: take_turns"):
            work()
    assert {name: content for name, content in files_in(table).items() if "digests" not in name} == before
    assert service.health().outside_writer.instant.requested == began
    assert [(each.kind, each.subject) for each in service.doctor().findings] == [("outside_writer", began)]


def test_a_writer_that_begins_during_our_write_stops_it(tmp_path):
    table, they = shared(tmp_path)
    with pytest.raises(lw.BusyError, match="without the lock"):
        lw.Table.open(Intercepted(table.location, once(is_data_file, they.begin))).upsert(batch(order("a", 3)))
    assert ("a", 2) in state(table)
    with pytest.raises(lw.BusyError, match="without the lock"):
        table.maintenance.compact(step="schedule")


def test_a_completed_commit_stops_nothing_and_is_reported_for_a_day(tmp_path):
    table, they = shared(tmp_path)
    theirs = table.history()[-1].requested
    table.upsert(batch(order("a", 3)))
    assert table.maintenance.compact().slices == 4
    assert table.maintenance.health().outside_writer.instant.requested == theirs
    assert taking_turns(table).maintenance.health().outside_writer is None
    they.fall_silent(theirs, minutes=25 * 60)
    assert table.maintenance.health().outside_writer is None


@pytest.mark.parametrize("version", [6, 9])
def test_plans_leave_out_the_file_groups_of_their_pending_write(tmp_path, version):
    table, they = shared(tmp_path, version=version)
    busy = next(each for each in table.file_slices() if each.partition == "region=eu")
    they.begin(groups=[busy.group])
    service = taking_turns(table).maintenance
    assert service.cluster().slices == 2
    assert service.compact().slices == (2 if version == 9 else 1)
    they.begin()
    assert service.cluster(sort_by="seq").slices == 0


@pytest.mark.parametrize(("heartbeat", "flink"), [(False, False), (True, True)])
def test_a_silent_write_that_may_go_on_is_rolled_back_only_on_request(tmp_path, heartbeat, flink):
    table, they = shared(tmp_path)
    if flink:
        mark_as_flinks(table)
    began = they.begin(heartbeat=heartbeat)
    assert table.maintenance.rollback(outside=True).live == (began,)
    they.fall_silent(began)
    for handle in (table, taking_turns(table)):
        assert "rollback" not in [need.service for need in handle.maintenance.health().needs]
        assert handle.maintenance.rollback().live == (began,)
    assert table.maintenance.rollback(outside=True).rolled_back == (began,)
    table.upsert(batch(order("a", 3)))


def test_a_silent_write_is_dead_once_its_engine_has_gone_on(tmp_path):
    table, they = shared(tmp_path)
    they.fall_silent(began := they.begin())
    they.upsert(order("a", 3))
    assert table.maintenance.clean().rolled_back == (began,)


def test_their_later_compaction_does_not_show_a_write_to_be_dead(tmp_path):
    table, they = shared(tmp_path)
    mark_as_flinks(table)
    they.fall_silent(began := they.begin())
    they.compact()
    assert taking_turns(table).maintenance.rollback().live == (began,)


@pytest.mark.parametrize(
    ("version", "action", "states"),
    [(6, "replacecommit", ["requested"]), (9, "clustering", ["requested", "inflight"])],
)
def test_a_clustering_plan_that_their_retired_job_left_can_be_removed(tmp_path, version, action, states):
    table, they = shared(tmp_path, version=version)
    slices = [{"partitionPath": each.partition, "fileId": each.file_id} for each in table.file_slices()]
    saved = {"inputGroups": [{"slices": slices}], "strategy": {"strategyClassName": "Theirs", "strategyParams": {}}}
    saved |= {"extraMetadata": {}, "preserveHoodieMetadata": True}
    plan = {"operationType": "CLUSTER", "clusteringPlan": saved, "extraMetadata": {}}
    time = str(int(table.history()[-1].last_time) + 1)
    for each in states:
        content = records.encode(records.CLUSTERING_PLAN, plan) if each == "requested" else b""
        Path(table.location, DIALECTS[version].path_of(Instant(time, action, each))).write_bytes(content)
    assert table.maintenance.rollback(outside=True).rolled_back == ()
    assert any(time in line for line in lw.adopt(disown(table.location)).changes)

    they.fall_silent(time)
    with pytest.raises(lw.BusyError, match="rollback --outside"):
        table.upsert(batch(order("a", 3)))
    assert table.maintenance.rollback(outside=True).rolled_back == (time,)
    table.upsert(batch(order("a", 3)))
    assert ("a", 3) in state(table)


def test_a_table_that_flink_upserts_keeps_its_file_groups_until_we_have_taken_over(tmp_path):
    table, _ = shared(tmp_path)
    mark_as_flinks(table)
    service = taking_turns(table).maintenance
    assert "Flink" in service.cluster().skipped
    service.compact()
    service.archive(keep_commits=1)
    assert "Flink" in service.cluster().skipped
    assert service.health().small_files == 0

    table.upsert(batch(order("a", 3)))
    service.archive(keep_commits=1)
    assert service.cluster().slices == 4


def test_a_table_that_flink_appends_to_is_clustered(tmp_path):
    table = create_orders(tmp_path, small_file_limit=0)
    Outsider(table).run(lambda table: table.bulk_insert(batch(order("a", 1))))
    mark_as_flinks(table)
    assert table.maintenance.cluster(sort_by="seq").slices == 1


def test_a_table_whose_index_lies_outside_it_keeps_its_file_groups(tmp_path):
    table, _ = shared(tmp_path)
    lw.adopt(disown(table.location), options={"hoodie.index.type": "HBASE"}, services_only=True)
    assert "index" in taking_turns(table).maintenance.cluster().skipped


def test_a_compaction_that_they_may_be_running_is_not_taken_over(tmp_path):
    table, they = shared(tmp_path)
    plan = table.maintenance.compact(step="schedule").instant.requested
    Path(table.location, f".hoodie/timeline/{plan}.compaction.inflight").touch()
    they.fall_silent(plan)
    with pytest.raises(lw.BusyError, match=f"compaction {plan}"):
        table.maintenance.compact()
    assert table.maintenance.rollback(outside=True).rolled_back == (plan,)
    assert table.maintenance.compact(step="execute").instant.requested == plan


@pytest.mark.parametrize("version", [6, 9])
def test_their_checkpoints_stay_on_the_active_timeline(tmp_path, version):
    table, they = shared(tmp_path, version=version)
    they.upsert(order("a", 3), extra={STREAMER: "orders,0:7", SINK: '{"one": "4"}'})
    they.upsert(order("a", 4), extra={SINK: '{"two": "9"}'})
    table.maintenance.compact()
    assert "checkpoint" in table.maintenance.archive(keep_commits=1).held_by
    assert extra_of_active_commits(table)[0][STREAMER] == "orders,0:7"

    table.upsert(batch(order("a", 5)))
    assert table.maintenance.archive(keep_commits=1).held_by is None
    (found,) = extra_of_active_commits(table)
    assert (found[STREAMER], json.loads(found[SINK])) == ("orders,0:7", {"one": "4", "two": "9"})


def test_a_commit_that_overtakes_their_write_repeats_no_checkpoint(tmp_path):
    table, they = shared(tmp_path)
    they.upsert(order("a", 3), extra={STREAMER: "orders,0:7"})
    they.fall_silent(they.begin())
    taking_turns(table).upsert(batch(order("u", 3, region="us")))
    table.maintenance.rollback(outside=True)
    table.upsert(batch(order("u", 4, region="us")))
    assert extra_of_active_commits(table)[-3:] == [{STREAMER: "orders,0:7"}, {}, {STREAMER: "orders,0:7"}]


def test_a_column_outlives_our_commit_that_overtook_their_write_in_version_6(tmp_path):
    table, they = shared(tmp_path, version=6)
    theirs = they.run(lambda table: table.upsert(batch(order("a", 3)).append_column("tier", pa.array(["gold"]))))
    commit = Path(table.location, DIALECTS[6].path_of(theirs))
    commit.rename(tmp_path / "not yet")
    for seq in (3, 4):
        taking_turns(table).upsert(batch(order("u", seq, region="us")))
    (tmp_path / "not yet").rename(commit)

    table.maintenance.compact()
    table.upsert(batch(order("u", 5, region="us")))

    assert ("a", "gold") in state(table, ("id", "tier"))


def test_a_compaction_repeats_no_checkpoint_that_came_after_its_plan(tmp_path):
    table, they = shared(tmp_path)
    table.maintenance.compact(step="schedule")
    they.upsert(order("a", 3), extra={STREAMER: "orders,0:7"})
    table.maintenance.compact(step="execute")
    assert extra_of_active_commits(table)[-2:] == [{}, {STREAMER: "orders,0:7"}]


def test_the_contract_outlives_spark_sqls_create_table_and_the_next_write_puts_it_back(tmp_path):
    table = create_orders(tmp_path, merge="first_wins", buckets=2)
    before = properties_of(table.location)
    disown(table.location, {"hoodie.database.name": "default"})
    assert lw.Table.open(table.location).contract == table.contract
    table.upsert(batch(order("a", 1)))
    assert properties_of(table.location) == before | {"hoodie.database.name": "default"}
