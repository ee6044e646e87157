"""A table with no sources, which another engine writes."""

import pytest
import yaml

import lakewright as lw
from lakewright.project import Project
from tests.support.foreign import LOCAL_INDEX
from tests.support.outsider import Outsider, disown
from tests.support.tables import create_orders, order, state

ENTRY = {"path": "orders", "type": "merge_on_read", "key": "id", "ordering": "seq", "partition_by": "region"}
WINDOW = {"cron": "0 0 * * *", "services": ["compact", "clean", "archive"], "retries": 0}


@pytest.fixture
def they(tmp_path):
    """They have made the table, written it twice, and are writing it again."""
    they = Outsider(create_orders(tmp_path, key_scope="partition"))
    they.upsert(order("a", 1), order("b", 1))
    they.upsert(order("a", 2))
    lw.adopt(disown(they.root), options=LOCAL_INDEX)
    return they


def project_of(folder, table=(), window=()):
    entry = ENTRY | {"key_scope": "partition"} | dict(table)
    settings = {"tables": {"orders": entry}, "windows": {"nightly": WINDOW | dict(window)}}
    (folder / "lakewright.yaml").write_text(yaml.safe_dump(settings | {"cleaning": {"retain_versions": 1}}))
    return Project.open(folder)


def test_a_writer_without_the_lock_fails_a_check_and_bars_the_services(tmp_path, they):
    with project_of(tmp_path, {"compact_after_commits": 1}) as project:
        assert list(project.ingest("orders")) == []
        status = project.monitor.check("orders")
        assert (list(status.failing), [need.service for need in status.due]) == (["outside_writer"], ["compact"])
        began = they.begin()
        status = project.monitor.check("orders")
        assert (began in status.failing["outside_writer"].cause, status.due) == (True, ())
        with pytest.raises(lw.BusyError, match="without the lock"):
            project.upkeep("orders").auto()


@pytest.mark.parametrize(
    "settings",
    [
        {"table": {"outside_writers": "take_turns"}},
        {"window": {"outside_writers": {"stop": ["true"], "restart": ["true"]}}},
    ],
    ids=["declared", "stopped by a hook"],
)
def test_a_window_serves_it_and_leaves_their_pending_write_alone(tmp_path, they, settings):
    they.fall_silent(began := they.begin())
    with project_of(tmp_path, **settings) as project:
        report = project.run_window("nightly")
        assert (report.failures, report.tables[0].reports["compact"].slices) == ({}, 1)
        assert state(project.table("orders"), view="read_optimized") == [("a", 2), ("b", 1)]
        assert [each.requested for each in project.table("orders").history() if not each.completed] == [began]
        assert project.monitor.check("orders").passed
