"""A command that is interrupted, killed or out of disk space can simply be run again."""

import errno
import itertools
import os
import shutil
from contextlib import suppress

import pytest

import lakewright as lw
from lakewright.project import Project
from lakewright.storage import LocalStorage
from tests.project.shop import statuses
from tests.support.faults import Intercepted, Killed


def full_disk():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt, 130), (full_disk, 1)])
@pytest.mark.parametrize("files_written", range(4))
def test_init_runs_again(lakewright, monkeypatch, fault, status, files_written):
    calls = itertools.count()

    def fail_in_time(descriptor):
        if next(calls) == files_written:
            raise fault()

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_in_time)
        lakewright("init", status=status)

    lakewright("init")
    lakewright("validate")


@pytest.fixture
def partitioned(shop):
    shop.configure(defaults={"type": "merge_on_read", "key": "id", "ordering": "seq", "partition_by": "status"})
    shop.write("exports/orders.csv", "a,1,created", "b,1,paid")
    return shop


def fail_at_change(patch, number, fault):
    """Make one change to a table's files raise. Return a list that then has an entry."""
    changes, failed = itertools.count(), []

    def failing(method):
        def call(*arguments):
            if next(changes) == number:
                failed.append(arguments)
                raise fault
            return method(*arguments)

        return call

    for name in ("create", "touch", "put_if_absent", "make_folder", "delete"):
        patch.setattr(LocalStorage, name, failing(getattr(LocalStorage, name)))
    return failed


@pytest.mark.slow
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), lw.StorageError("No space left on device.")], ids=type)
def test_the_first_load_of_a_partitioned_table_runs_again(partitioned, monkeypatch, fault):
    with Project.open(partitioned.file) as project:
        for step in itertools.count():
            with monkeypatch.context() as patch, suppress(KeyboardInterrupt, lw.LakewrightError):
                failed = fail_at_change(patch, step, fault)
                list(project.load("orders"))

            list(project.load("orders"))

            assert statuses(project.table("orders")) == {"a": "created", "b": "paid"}
            shutil.rmtree(partitioned.folder / "lake")
            if not failed:
                break
    assert step > 10


@pytest.mark.slow
def test_a_killed_migration_is_no_table_and_runs_again(lakewright, project, shop):
    def die(method, path):
        raise Killed

    copy = shop.folder / "lake/orders-migrated"
    with pytest.raises(Killed):
        project.table("orders").migrate(Intercepted(copy, lambda *call: list(copy.glob("*.parquet")) and die(*call)))

    assert "has not finished" in lakewright("doctor", copy, status=1).stderr
    assert "identical" in lakewright("migrate", "orders").stdout
    lakewright("doctor", copy)
