"""What is particular to writing table versions 6 and 8. Spark judges them in tests/spark."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.format import records
from lakewright.format.file_names import DataFileName
from lakewright.format.log_file import BlockType, find_blocks
from lakewright.services import compaction
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import LocalStorage
from tests.support.faults import Intercepted, Killed, dying_at, is_commit_point, is_data_file, once
from tests.support.tables import ORDERS, TABLE_TYPES, SteppingClock, batch, create_orders, order, state


@pytest.fixture
def table(tmp_path):
    table = create_orders(tmp_path, version=6, small_file_limit=0)
    table.upsert(batch(order("a", 1), order("b", 1), order("u", 1, region="us")))
    return table


def logs(table):
    return sorted(Path(table.location).glob("region=*/.*.log.*"), key=lambda path: path.name.partition("_")[2])


def interrupted(table, meanwhile, at=is_data_file, **settings):
    return lw.Table.open(Intercepted(table.location, after=once(at, meanwhile)), **settings)


def die_in(table, work):
    with pytest.raises(Killed):
        work(dying_at(table, is_commit_point))


def as_sparks(log):
    """With a token that does not tell who wrote it."""
    return log.rename(log.with_name(f"{log.name.rpartition('_')[0]}_0-12-345"))


@pytest.mark.parametrize(
    ("version", "settings", "named"),
    [
        (7, {}, "version 6, 8 or 9"),
        (6, {"ordering": ["seq", "status"]}, "version 6 holds one ordering field"),
        (8, {"ordering": ["seq", "status"]}, "version 8 holds one ordering field"),
        (6, {"buckets": 2, "concurrency": "non_blocking"}, "version 6 cannot hold concurrency 'non_blocking'"),
        (8, {"buckets": 2, "concurrency": "non_blocking", "ordering": "status"}, "version 8, Spark cannot compare"),
        (6, {"ordering": "price"}, "version 6, Spark cannot compare the ordering column 'price'"),
        (8, {"ordering": "price"}, "version 8, Spark cannot compare the ordering column 'price'"),
    ],
)
def test_what_a_version_cannot_hold_is_refused_by_name(tmp_path, version, settings, named):
    schema = ORDERS.append(pa.field("price", pa.decimal128(9, 2)))
    with pytest.raises(lw.ConfigError, match=named):
        lw.Table.create(tmp_path / "t", schema, key="id", type="merge_on_read", version=version, **settings)
    assert not (tmp_path / "t").exists()


@pytest.mark.parametrize("version", [6, 8])
@pytest.mark.parametrize("merge", ["event_time", "commit_time", "first_wins"])
def test_the_contract_and_the_version_outlast_writes_and_a_migration(tmp_path, version, merge):
    table = create_orders(tmp_path, version=version, merge=merge)
    table.upsert(batch(order("a", 1)))
    table.migrate(tmp_path / "moved")
    assert lw.Table.open(table.location).contract.differences(table.contract) == []
    assert lw.Table.open(tmp_path / "moved").contract.differences(table.contract) == []


def test_logs_are_avro_and_count_up_in_their_slice_which_a_planned_compaction_begins(table):
    base = table.history()[0].requested
    for seq in (2, 3):
        last = table.upsert(batch(order("a", seq)))
    plan = table.maintenance.compact(step="schedule").instant
    table.upsert(batch(order("a", 4)))

    names = [DataFileName.parse(path.name) for path in logs(table)]
    assert [(name.instant, name.log_version) for name in names] == [(base, 1), (base, 2), (plan.requested, 1)]
    content = pa.py_buffer(logs(table)[0].read_bytes())
    assert [block.type for block in find_blocks(content.slice, content.size)] == [BlockType.AVRO]
    assert json.loads(Path(table.location, f".hoodie/{last.requested}.deltacommit").read_text())["compacted"] is False

    die_in(table, lambda dying: dying.maintenance.compact(step="execute"))
    table.maintenance.compact(step="execute")
    table.maintenance.clean(retain_commits=1, all_orphans=True)
    assert state(table) == [("a", 4), ("b", 1), ("u", 1)]
    assert state(table, view="read_optimized") == [("a", 3), ("b", 1), ("u", 1)]


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_write_that_is_overtaken_begins_again_so_no_checkpoint_or_change_is_passed_over(tmp_path, type):
    table = create_orders(tmp_path, type, version=6)
    table.upsert(batch(order("a", 1), order("u", 1, region="us")))
    quick = []

    def overtake():
        quick.append(table.upsert(batch(order("u", 2, region="us")), checkpoint=lw.CheckpointMove("quick", None, "1")))

    slow = interrupted(table, overtake).upsert(batch(order("a", 2)), checkpoint=lw.CheckpointMove("slow", None, "1"))
    assert slow.requested > quick[0].requested
    assert table.checkpoints() == {"quick": "1", "slow": "1"}
    assert table.changes(since=quick[0].completed).to_arrow()["id"].to_pylist() == ["a"]


def test_a_restore_to_a_compaction_that_completed_late_has_the_checkpoints_of_its_rows(table):
    table.upsert(batch(order("a", 2)), checkpoint=lw.CheckpointMove("source", None, "2"))
    later = batch(order("a", 3))
    slow = interrupted(table, lambda: table.upsert(later, checkpoint=lw.CheckpointMove("source", "2", "3")))
    compaction = slow.maintenance.compact().instant
    assert (state(table)[0], table.checkpoints()) == (("a", 3), {"source": "3"})
    table.maintenance.restore(compaction.requested)
    assert (state(table)[0], table.checkpoints()) == (("a", 2), {"source": "2"})


def test_a_restore_keeps_the_planned_compaction_whose_time_a_kept_log_bears(table):
    table.upsert(batch(order("a", 2)))
    table.maintenance.compact(step="schedule")
    kept = table.upsert(batch(order("a", 3)))
    table.upsert(batch(order("a", 4)))
    table.maintenance.restore(kept.requested)
    assert (state(table)[0], len(logs(table))) == (("a", 3), 2)
    table.maintenance.compact()
    assert state(table, view="read_optimized")[0] == ("a", 3)


@pytest.mark.parametrize("retention", [{"retain_commits": 2}, {"retain": timedelta(hours=1)}], ids=str)
def test_cleaning_counts_a_slow_compaction_from_when_it_completed(tmp_path, retention):
    clock = SteppingClock()
    table = create_orders(tmp_path, version=6, clock=clock)
    for seq in (1, 2):
        table.upsert(batch(order("a", seq)))

    def meanwhile():
        for seq in (3, 4):
            table.upsert(batch(order("a", seq)))
        clock.advance(hours=2)

    interrupted(table, meanwhile, clock=clock).maintenance.compact()
    assert table.maintenance.clean(**retention).files == 0
    clock.advance(hours=2)
    table.upsert(batch(order("a", 5)))
    assert table.maintenance.clean(**retention).files == 2


def test_a_rollback_finds_another_engines_log_by_its_blocks_and_spares_the_rest(table):
    table.upsert(batch(order("a", 2)))
    committed = logs(table)
    die_in(table, lambda dying: dying.upsert(batch(order("a", 9))))
    as_sparks(logs(table)[-1])
    assert state(table)[0] == ("a", 2)
    assert table.maintenance.rollback().files == 1
    assert logs(table) == committed


@pytest.fixture
def large_files(monkeypatch):
    """A small slice would be rewritten, and get no log, while a write that died might still reach it."""
    monkeypatch.setattr("lakewright.interop.log_visibility.LARGE_FILE_BYTES", 0)


@pytest.mark.usefixtures("large_files")
def test_a_log_that_holds_a_commit_is_no_orphan_whatever_its_name_says(table):
    """Spark continues a slice under the token of its last log, which we may have deleted meanwhile."""
    table.upsert(batch(order("b", 2)))
    die_in(table, lambda dying: dying.upsert(batch(order("a", 9))))
    _, dead = logs(table)
    table.maintenance.rollback()
    commit = Path(table.location, f".hoodie/{table.upsert(batch(order('a', 2))).requested}.deltacommit")
    _, log = logs(table)
    commit.write_text(commit.read_text().replace(log.name, dead.name))
    log.rename(dead)

    assert table.maintenance.clean(all_orphans=True).orphans == 0
    assert state(lw.Table.open(table.location))[0] == ("a", 2)


def test_a_dead_log_that_sparks_plan_names_stays_as_an_empty_file_until_the_plan_has_run(table):
    table.upsert(batch(order("a", 2)))
    die_in(table, lambda dying: dying.upsert(batch(order("a", 9))))
    dead = logs(table)[-1]
    planned = table.maintenance.compact(step="schedule").instant
    path = Path(table.location, f".hoodie/{planned.requested}.compaction.requested")
    plan = records.decode(path.read_bytes())
    plan["operations"][0]["deltaFilePaths"].append(dead.name)
    path.write_bytes(records.encode(records.COMPACTION_PLAN, plan))

    table.maintenance.clean(all_orphans=True)
    assert dead.read_bytes() == b""
    table.maintenance.compact()
    assert table.maintenance.clean().orphans == 1
    assert state(table, view="read_optimized")[0] == ("a", 2)


def plan_as_spark_for_a_dead_log(table):
    die_in(table, lambda dying: dying.upsert(batch(order("a", 9))))
    snapshot = Snapshot.load(LocalStorage(Path(table.location)))
    planned = replace(snapshot.latest_slices[0], logs=tuple(snapshot.inventory.uncommitted))
    time = snapshot.timeline.next_time(datetime.now(UTC), "", snapshot.properties.zone)
    Path(table.location, f".hoodie/{time}.compaction.requested").write_bytes(
        compaction.Compaction.encode_plan(snapshot, [planned])
    )


def test_logs_follow_a_rewrite_that_overtook_sparks_plan_for_a_dead_log(table):
    plan_as_spark_for_a_dead_log(table)

    table.upsert(batch(order("a", 2)))
    table.upsert(batch(order("a", 3)))

    assert state(table)[0] == ("a", 3)
    table.maintenance.compact()
    assert state(table)[0] == ("a", 3)


def test_a_killed_clustering_is_a_replace_that_stops_no_writer(table):
    table.upsert(batch(order("c", 1)))
    die_in(table, lambda dying: dying.maintenance.cluster())
    assert (table.history()[-1].action, table.history()[-1].state) == ("replacecommit", "inflight")
    table.upsert(batch(order("a", 2)))
    assert table.maintenance.cluster().slices == 2
    assert {each.state for each in table.history()} == {"completed"}
    assert state(table) == [("a", 2), ("b", 1), ("c", 1), ("u", 1)]


def test_a_cleaning_repeats_its_plan_in_its_inflight_file_where_hudi_reads_it(table):
    table.upsert(batch(order("a", 2)))
    table.maintenance.compact()
    cleaning = Path(table.location, ".hoodie", table.maintenance.clean(retain_commits=1).instant.requested)
    assert records.decode(cleaning.with_suffix(".clean.inflight").read_bytes())["filePathsToBeDeletedPerPartition"]


@pytest.mark.usefixtures("large_files")
def test_a_rollback_spares_the_log_that_a_live_write_has_only_begun(table):
    table.upsert(batch(order("a", 2), order("u", 2, region="us")))
    die_in(table, lambda dying: dying.upsert(batch(order("u", 3, region="us"))))
    spared = []

    def roll_back_while_the_log_is_empty(method, path):
        if is_data_file(method, path):
            (log := Path(table.location, path)).touch()
            table.maintenance.rollback()
            spared.append(log.exists())
            log.unlink(missing_ok=True)

    lw.Table.open(Intercepted(table.location, roll_back_while_the_log_is_empty)).upsert(batch(order("a", 4)))
    assert spared == [True]
    assert (state(table), len(logs(table))) == ([("a", 4), ("b", 1), ("u", 2)], 3)
