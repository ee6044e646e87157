import shutil

import pytest

from lakewright.errors import ConfigError, DataError
from lakewright.project import Project
from tests.project.shop import fill, statuses


def test_every_piece_of_work_is_in_the_ledger(shop, project):
    fill(shop, project)
    project.run_window("nightly")
    project.upkeep("orders").run("clean")

    runs = project.runs("orders")

    assert [(run.kind, run.label) for run in runs] == [
        ("load", "initial_load"),
        ("ingest", "drops"),
        ("window", "nightly"),
        ("compaction", None),
        ("cleaning", None),
    ]
    assert {(run.table, run.outcome, run.dagster_run_id) for run in runs} == {("orders", "succeeded", "run-1")}
    load, ingest, _, compaction, _ = runs
    history = [instant.requested for instant in project.table("orders").history()]
    assert [load.instant, ingest.instant, compaction.instant] == history
    assert (load.counts["rows_inserted"], ingest.counts["rows_updated"], compaction.counts["log_files"]) == (2, 1, 1)


def test_a_bad_batch_is_recorded_as_failed_and_holds_no_window_up(shop, project, clock):
    fill(shop, project)
    shop.drop("orders", ",3,no key")

    with pytest.raises(DataError) as caught:
        list(project.ingest("orders"))

    assert [(run.outcome, run.error) for run in project.runs("orders", limit=1)] == [("failed", str(caught.value))]
    assert project.run_window("nightly").tables[0].reports["compact"].slices == 1
    assert clock.seconds_passed == 0


def test_losing_the_control_database_loses_history_and_replays_nothing(shop, project):
    fill(shop, project)
    project.close()
    shutil.rmtree(shop.folder / ".lakewright")

    with Project.open(shop.file) as reopened:
        assert [*reopened.load("orders"), *reopened.ingest("orders")] == []
        assert reopened.runs("orders") == []
        assert statuses(reopened.table("orders")) == {"a": "paid", "b": "created"}


def test_reading_and_dry_runs_need_no_control_database(shop, project):
    fill(shop, project)
    project.close()
    shutil.rmtree(shop.folder / ".lakewright")

    with Project.open(shop.file) as reopened:
        assert reopened.upkeep("orders").run("compact", dry_run=True).report.slices == 1
        assert reopened.upkeep("orders").run("clean", dry_run=True).report.files == 0
        assert reopened.health("orders").log_files == 1
        assert len(reopened.plan_window("nightly").steps) == 2

    assert not (shop.folder / ".lakewright").exists()


def test_cleaning_keeps_what_the_project_says_unless_told_otherwise(shop, project):
    fill(shop, project)
    project.upkeep("orders").run("compact")
    shop.drop("orders", "a,3,shipped")
    list(project.ingest("orders"))

    assert project.upkeep("orders").run("clean").report.files == 0
    assert project.upkeep("orders").run("clean", retain_commits=1, dry_run=True).report.files == 2
    shop.configure(cleaning={"retain_commits": 1})
    with Project.open(shop.file) as strict:
        assert strict.upkeep("orders").run("clean").report.files == 2
    assert statuses(project.table("orders")) == {"a": "shipped", "b": "created"}


def test_upkeep_of_a_table_that_is_not_created_yet_does_nothing(shop, project):
    assert [each.results for each in project.run_window("nightly").tables] == [(), ()]
    assert project.health_of_tables() == {"orders": None, "returns": None}
    assert not (shop.folder / "lake").exists()


def test_a_misspelt_name_gets_the_nearest_ones(project):
    with pytest.raises(ConfigError, match=r"no table 'order'.*orders"):
        project.ingest("order")
    with pytest.raises(ConfigError, match=r"no window 'nigtly'.*nightly"):
        project.run_window("nigtly")
