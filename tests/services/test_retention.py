import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.services import cleaning
from tests.support.faults import Intercepted, is_data_file, once
from tests.support.tables import TABLE_TYPES, SteppingClock, batch, create_orders, files_in, order, state

EVENTS = pa.schema({"id": pa.int64(), "at": pa.timestamp("us", "UTC"), "day": pa.date32(), "text": pa.string()})


def versions(folder, count=5, **settings):
    table = create_orders(folder, "copy_on_write", **settings)
    return table, [table.upsert(batch(order("a", seq))) for seq in range(count)]


def test_cleaning_by_versions_keeps_that_many_of_each_file_and_changes_before_them_are_refused(tmp_path):
    table, commits = versions(tmp_path)
    assert table.maintenance.clean(retain_versions=2).files == 3
    assert table.maintenance.clean(retain_versions=1).files == 1
    table.maintenance.archive(1)
    for cdc in (False, True):
        with pytest.raises(lw.TimeRangeError, match=f"earliest time that can be read is {commits[4].requested}"):
            table.changes(since=commits[1].completed, until=commits[2].completed, cdc=cdc).to_arrow()


def test_the_retention_counts_archived_commits_too(tmp_path):
    table, commits = versions(tmp_path)
    table.maintenance.archive(1)
    assert table.maintenance.clean(retain_commits=3).files == 2
    assert state(table, as_of=commits[2].requested) == [("a", 2)]
    table.upsert(batch(order("b", 1, region="us")))
    table.maintenance.archive(1)
    with pytest.raises(lw.TimeRangeError, match="cleaning has removed"):
        table.scan(as_of=commits[1].requested)


def test_a_backlog_is_cleaned_in_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(cleaning, "FILES_PER_STEP", 2)
    table, _ = versions(tmp_path, 6)
    assert table.maintenance.clean(retain_commits=1).files == 5
    assert [each.action for each in table.history()].count("clean") == 3


def test_a_failed_delete_fails_the_run_and_the_next_finishes_it(tmp_path):
    def refuse(method, path):
        if method == "delete" and path.endswith(f"{commits[1].requested}.parquet"):
            raise lw.StorageError("Access denied")

    table, commits = versions(tmp_path)
    with pytest.raises(lw.StorageError, match="Access denied"):
        lw.Table.open(Intercepted(table.location, refuse)).maintenance.clean(retain_commits=1)
    assert table.history()[-1].state != "completed"
    table.maintenance.clean()
    assert len(table.file_slices(all_versions=True)) == 1


def test_an_orphan_that_nothing_explains_is_named_spared_and_holds_up_archival(tmp_path):
    table, commits = versions(tmp_path, 1)
    lost = table.upsert(batch(order("b", 1, region="us")))
    for path in Path(table.location, ".hoodie/timeline").glob(f"{lost.requested}*"):
        path.unlink()
    for seq in (1, 2):
        table.upsert(batch(order("a", seq)))
    Path(table.location, "region=eu/notes.txt").write_text("mine")

    (path,) = table.maintenance.clean().unexplained
    assert lost.requested in path
    assert path in table.maintenance.archive(1).held_by
    assert table.history()[0] == commits[0]

    assert table.maintenance.clean(all_orphans=True).orphans == 1
    assert table.maintenance.archive(1).held_by is None
    assert Path(table.location, "region=eu/notes.txt").exists()


def test_another_attempts_file_is_an_orphan_and_a_running_writes_is_not(tmp_path):
    table, _ = versions(tmp_path, 1)
    path = Path(table.location, table.file_slices()[0].base.path)
    shutil.copy(path, twin := path.with_name(path.name.replace("_0-0-0_", "_1-0-0_")))
    reports = []
    hook = once(is_data_file, lambda: reports.append(table.maintenance.clean(all_orphans=True)))
    lw.Table.open(Intercepted(table.location, after=hook)).upsert(batch(order("b", 1, region="us")))
    assert (reports[0].orphans, twin.exists(), state(table)) == (1, False, [("a", 0), ("b", 1)])


def test_a_checkpoints_file_goes_once_no_retained_commit_names_it(tmp_path):
    table = create_orders(tmp_path, "copy_on_write")
    for seq in range(4):
        move = lw.CheckpointMove("s", f"list-{seq - 1}" if seq else None, f"list-{seq}", {f"list-{seq}": b""})
        table.upsert(batch(order("a", seq)), checkpoint=move)
    folder = Path(table.location, ".hoodie/lakewright/checkpoints")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    table.maintenance.clean(retain_commits=3)
    assert sorted(path.name for path in folder.iterdir()) == ["list-1", "list-2", "list-3"]


@pytest.mark.parametrize(
    "settings", [{"type": t} for t in TABLE_TYPES] + [{"buckets": 1, "concurrency": "non_blocking"}]
)
def test_a_partition_expires_by_its_last_write_which_no_service_renews(tmp_path, settings):
    clock = SteppingClock()
    table = create_orders(tmp_path, clock=clock, partition_ttl="30d", **settings)
    for seq in (1, 2):
        table.upsert(batch(order("old", seq), order("new", seq, region="us")))
    clock.advance(days=20)
    table.upsert(batch(order("new", 3, region="us")))
    table.maintenance.compact_logs()
    table.maintenance.compact()
    table.maintenance.cluster("seq")
    table.maintenance.clean(retain_commits=1)
    table.maintenance.archive(1)
    assert table.maintenance.expire() == lw.ExpiryReport()
    clock.advance(days=11)
    files = files_in(table)
    assert table.maintenance.expire(dry_run=True).partitions == ("region=eu",)
    assert files_in(table) == files

    assert table.maintenance.expire().instant.action == "replacecommit"
    assert state(table) == [("new", 3)]
    assert table.maintenance.expire("1s", dry_run=True).partitions == ("region=us",)


@pytest.mark.parametrize(
    ("partition_by", "kept"),
    [("day(at)", [3, 4]), ("day", [3, 4]), ("text", [3, 4]), ("month(at)", [2, 3, 4]), (["text", "hour(at)"], [3, 4])],
)
def test_a_partition_expires_once_all_of_its_period_is_past_and_never_without_a_date(tmp_path, partition_by, kept):
    clock = SteppingClock(datetime(2026, 3, 1, 12, tzinfo=UTC))
    times = [datetime(2026, *day, 13, tzinfo=UTC) for day in [(1, 31), (2, 18), (2, 19)]]
    days = [time.date() for time in times]
    table = lw.Table.create(tmp_path, EVENTS, key="id", partition_by=partition_by, clock=clock)
    table.upsert(pa.table([[1, 2, 3, 4], [*times, None], [*days, None], [*map(str, days), "soon"]], schema=EVENTS))
    table.maintenance.expire(timedelta(days=10), by="date")
    assert sorted(table.scan().to_arrow()["id"].to_pylist()) == kept


@pytest.mark.parametrize(
    ("partition_by", "arguments", "message"),
    [
        (None, {"ttl": "1d"}, "would keep nothing"),
        ("day", {"ttl": timedelta(0)}, "partition_ttl"),
        ("id", {"ttl": "1d", "by": "date"}, "needs one partition column of dates"),
    ],
)
def test_a_time_to_live_that_makes_no_sense_is_refused(tmp_path, partition_by, arguments, message):
    with pytest.raises(lw.ConfigError, match=message):
        lw.Table.create(tmp_path, EVENTS, key="id", partition_by=partition_by).maintenance.expire(**arguments)
