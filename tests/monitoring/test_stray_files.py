"""A base file of no instant hides its group's logs from Spark. The next check removes it, and says so."""

import shutil
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import lakewright as lw
from lakewright.format.instants import format_time
from tests.project.shop import statuses
from tests.support.tables import batch, create_orders, order, state


def plant_stray(table, time=None):
    (file_slice,) = table.file_slices()
    time = time or format_time(datetime.now(UTC) + timedelta(milliseconds=1))
    base = Path(table.location, file_slice.base.path)
    return Path(shutil.copy(base, base.with_name(f"{file_slice.file_id}_0-0-0_{time}.parquet")))


def test_the_next_check_removes_a_stray_and_alerts_once(watched):
    table = watched.project.table("orders")
    stray = plant_stray(table)
    content = stray.read_bytes()
    list(watched.project.monitor.preview({}))
    assert stray.exists()

    assert watched.tell() == ["Alert: stray base file removed, orders"]
    assert stray.name in watched.last_body
    assert not stray.exists()
    assert statuses(table) == {"a": "paid", "b": "created"}
    watched.clock.skip(minutes=10)
    assert watched.tell() == []

    (finding,) = table.maintenance.doctor().findings
    assert Path(table.location, finding.subject).read_bytes() == content
    table.maintenance.clean(all_orphans=True)
    assert table.maintenance.doctor().findings == ()


def test_without_checks_a_stray_makes_the_rollback_due(watched):
    table = watched.project.table("orders")
    dead = watched.plant()
    table.maintenance.rollback()
    stray = plant_stray(table, dead)

    (result,) = table.maintenance.auto()
    assert (result.service, result.report.strays, stray.exists()) == ("rollback", (stray.name,), False)
    assert table.maintenance.doctor().findings == ()


def test_the_file_of_a_pending_write_is_no_stray(watched):
    pending = plant_stray(watched.project.table("orders"), watched.plant())
    watched.project.monitor.sweep()
    assert pending.exists()


@pytest.mark.parametrize("version", [6, 9])
@pytest.mark.parametrize("has_archived", [False, True])
def test_a_savepoint_of_the_oldest_commit_does_not_make_a_later_stray_count(tmp_path, version, has_archived):
    table = create_orders(tmp_path, "copy_on_write", version=version)
    oldest = [table.upsert(batch(order("a", seq))) for seq in range(1 + has_archived)][-1]
    table.maintenance.archive(1)
    table.maintenance.savepoint(oldest.requested)
    time.sleep(0.005)
    stray = plant_stray(table, format_time(datetime.now(UTC) - timedelta(milliseconds=2)))
    stray = stray.rename(stray.with_name("0" + stray.name))
    table.upsert(batch(order("b", 1)))

    fresh = lw.Table.open(table.location)
    assert state(fresh) == [("a", int(has_archived)), ("b", 1)]
    assert fresh.maintenance.rollback().strays == (str(stray.relative_to(table.location)),)
