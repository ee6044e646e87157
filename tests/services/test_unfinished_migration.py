"""Wherever a migration stops, its copy is either finished or cannot be opened, and the next migration succeeds."""

import itertools
from contextlib import suppress
from pathlib import Path

import pytest

import lakewright as lw
from lakewright.commit import creation
from tests.support.faults import Intercepted, Killed, is_commit_point, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import ORDERS, batch, order, state

ROWS = [("a", 1), ("b", 1)]


@pytest.fixture
def old(tmp_path):
    table = lw.Table.create(tmp_path / "old", ORDERS, key="id", ordering="seq", partition_by="region")
    table.upsert(batch(order("a", 1), order("b", 1, region="us")))
    return table


def failing_from(change_number, fault):
    """A hook that raises at that change to storage. Only an interrupt lets later calls through."""
    changes, failed = itertools.count(), []

    def before(method, path):
        is_change = method not in ("list", "get", "get_versioned", "read_range", "process_lock")
        if (is_change and next(changes) == change_number) or (failed and fault is not KeyboardInterrupt):
            failed.append(path)
            raise fault

    return before, failed


@pytest.mark.slow
@pytest.mark.parametrize("fault", [KeyboardInterrupt, Killed, lw.StorageError])
def test_a_migration_that_stops_at_any_step_runs_again(old, tmp_path, fault):
    for step in itertools.count():
        copy, (before, failed) = tmp_path / f"copy-{step}", failing_from(step, fault)
        with suppress(fault, lw.CommitUnknownError):
            old.migrate(Intercepted(copy, before), type="merge_on_read")

        try:
            assert state(lw.Table.open(copy)) == ROWS
        except (lw.TableNotFoundError, lw.ConfigError):
            assert old.migrate(copy, partition_by=None, version=6).identical
            assert state(lw.Table.open(copy)) == ROWS
            assert not list(copy.glob("region=*"))
        if not failed:
            break
    assert step > 10


def test_an_unfinished_copy_says_what_it_is(old, tmp_path):
    def open_and_create():
        for use in (lw.Table.open, lambda copy: lw.Table.create(copy, ORDERS, key="id")):
            with pytest.raises(lw.ConfigError, match=r"migration that has not finished.*run it again"):
                use(tmp_path / "copy")
        seen.append(True)

    seen = []
    old.migrate(Intercepted(tmp_path / "copy", after=once(is_commit_point, open_and_create)))

    assert seen


def test_a_live_migration_keeps_its_copy(old, tmp_path):
    def migrate_too():
        with pytest.raises(lw.BusyError, match="Another migration is filling"):
            old.migrate(tmp_path / "copy")

    assert old.migrate(Intercepted(tmp_path / "copy", once(is_data_file, migrate_too))).identical


def test_a_killed_migration_is_replaced_and_the_users_hidden_files_stay(old, tmp_path):
    copy = tmp_path / "copy"
    copy.mkdir()
    (copy / ".gitkeep").touch()
    dying = f"type(table.context.storage)({str(copy)!r}, table.context.storage._before)"
    run_and_kill_before_commit(old, f"table.migrate({dying})")

    assert old.migrate(copy).identical

    assert len(lw.Table.open(copy).history()) == 1
    assert Path(copy, ".gitkeep").exists()


@pytest.mark.s3
def test_on_s3_a_dead_migration_is_replaced_once_its_heartbeat_has_stopped(old, s3, monkeypatch):
    def die(*_):
        raise Killed

    old = lw.Table.open(old.location, lock_expiry="2s")
    with monkeypatch.context() as patch:
        for step in ("update_properties", "remove_heartbeat"):
            patch.setattr(creation, step, die)
        with pytest.raises(Killed):
            old.migrate(s3)
    with pytest.raises(lw.ConfigError, match="has not finished"):
        lw.Table.open(s3)

    assert old.migrate(s3, partition_by=None).identical

    assert state(lw.Table.open(s3)) == ROWS
    assert len(lw.Table.open(s3).history()) == 1
