"""Commands beside other writers, living and dead."""

import json
import os

import pytest

from lakewright import Table
from lakewright.errors import BusyError, CheckpointConflictError, CommitUnknownError, StorageError
from lakewright.ingest.loop import MAX_ATTEMPTS
from tests.cli.races import assert_racers_commit_each_file_once


@pytest.mark.slow
@pytest.mark.parametrize("command", ["load", "ingest"])
def test_two_processes_commit_each_file_once(tmp_path, command):
    assert_racers_commit_each_file_once(tmp_path, "lake", command)


@pytest.mark.slow
def test_an_ingest_does_not_give_up_while_another_keeps_ahead_of_it(lakewright, shop, project, monkeypatch):
    open_write, losses = Table.open_write, iter(range(MAX_ATTEMPTS + 1))

    def outrun(*arguments, **options):
        if next(losses, None) is not None:
            raise CheckpointConflictError("Another process took rows first.")
        return open_write(*arguments, **options)

    monkeypatch.setattr(Table, "open_write", outrun)
    monkeypatch.setattr("lakewright.ingest.loop._BACKOFF_SECONDS", 0)
    shop.drop("orders", "b,2,paid")

    assert "1 updated" in lakewright("ingest", "orders").stdout
    assert next(losses, None) is None


@pytest.mark.parametrize("kind", [BusyError, CommitUnknownError, StorageError])
def test_a_first_commits_failure_is_reported_though_storage_stays_down(lakewright, shop, monkeypatch, kind):
    def failing(error):
        def fail(*arguments, **options):
            raise error

        return fail

    monkeypatch.setattr(Table, "open_write", failing(kind("The cause. The remedy.")))
    monkeypatch.setattr(Table, "discard_if_unwritten", failing(StorageError("Still down.")))

    assert lakewright("load", "orders", status=1).stderr == "Error in orders: The cause. The remedy.\n"


def test_rollback_removes_a_dead_write_and_names_a_live_one(lakewright, shop, project):
    dead, live = "20200101000000000", "20200102000000000"
    timeline = shop.folder / "lake/orders/.hoodie/timeline"
    for instant in (dead, live):
        (timeline / f"{instant}.deltacommit.requested").touch()
    os.utime(timeline / f"{dead}.deltacommit.requested", (0, 0))

    assert lakewright("rollback", "lake/orders", "--dry-run").stdout == (
        f"lake/orders: would roll back the dead write {dead}; left the write {live} alone, as it shows life\n"
    )
    lakewright("rollback", "orders", "--dry-run")
    report = json.loads(lakewright("rollback", "orders", "--json").stdout)

    assert (report["rolled_back"], report["live"], report["dry_run"]) == ([dead], [live], False)
    assert [instant.requested for instant in project.table("orders").history() if not instant.completed] == [live]
    [run] = [run for run in project.runs("orders") if run.kind == "rollback"]
    assert (run.instant, run.counts) == (report["instant"], {"rolled_back": 1, "files": 0, "live": 1, "strays": 0})
