import dagster as dg
import pytest

from dagster_lakewright.local.runs import RunFailedError
from lakewright.project import Project


@pytest.mark.slow
def test_each_service_is_a_job_with_a_dry_run_and_an_entry_in_the_ledger(loaded, runs):
    for seq in (2, 3):
        loaded.change("orders", f"{seq}.csv", (1, seq, "paid"))
        loaded.ingest("orders")
    before = loaded.instants("orders")
    runs.job("compact", dry_run=True)
    assert loaded.instants("orders") == before
    jobs = {
        "compact_logs": ({}, "log_files"),
        "compact": ({"max_bytes": "1GiB", "max_time": "1h"}, "slices"),
        "cluster": ({"sort_by": ["status"]}, "slices"),
        "clean": ({"retain_versions": 1}, "files"),
        "archive": ({"keep_commits": 1}, "archived"),
        "savepoint": ({"comment": "kept"}, "files"),
    }

    for job, (config, count) in jobs.items():
        assert runs.job(job, tables=["orders"], **config).totals[f"{job}_{count}"] > 0, job
    runs.job("expire")
    runs.job("rollback")

    with Project.open(loaded.file) as project:
        entries = [each for each in project.runs("orders") if each.dagster_run_id]
        assert (len({each.kind for each in entries}), {each.reason for each in entries}) == (8, {"on request"})
        runs.job("savepoint", tables=["orders"], release=project.health("orders").savepoints[0])
        assert project.health("orders").savepoints == ()
    assert loaded.rows("orders") == [(1, 3, "paid"), (2, 1, "new"), (3, 1, "new")]


@pytest.mark.parametrize(
    ("job", "config", "cause"),
    [
        ("compact", {"tables": ["orders", "custmers"]}, "no table 'custmers'"),
        ("cluster", {"tables": ["orders"], "sort_by": ["colour"]}, "'colour' is not a column"),
        ("clean", {"tables": ["orders"], "retain": "0h"}, "longer than zero"),
        ("expire", {"ttl": "1s"}, "Name the `tables`"),
    ],
)
def test_bad_config_is_refused_with_its_cause_and_nothing_is_touched(loaded, runs, job, config, cause):
    with pytest.raises(RunFailedError, match=cause):
        runs.job(job, **config)

    assert len(loaded.instants("orders")) == 1


@pytest.mark.slow
def test_restore_needs_the_table_s_name_as_confirmation(loaded, runs):
    runs.job("savepoint", tables=["orders"])
    loaded.change("orders", "1.csv", (1, 2, "spoilt"))
    loaded.ingest("orders")

    with pytest.raises(RunFailedError, match="set `confirm: orders`"):
        runs.job("restore", table="orders", confirm="yes")
    runs.job("restore", table="orders", confirm="orders", dry_run=True)
    assert loaded.rows("orders")[0] == (1, 2, "spoilt")

    runs.job("restore", table="orders", confirm="orders")

    assert loaded.rows("orders")[0] == (1, 1, "new")
    changed = runs.instance.get_latest_materialization_event(dg.AssetKey("orders")).asset_materialization
    assert changed.metadata["restore_discarded"].value == 1


@pytest.mark.slow
def test_ingestion_passes_over_a_table_while_an_operator_has_paused_it(loaded, runs):
    loaded.change("orders", "1.csv", (1, 2, "paid"))
    loaded.change("customers", "1.csv", (7, 2, "gone"))

    runs.job("pause", tables=["orders"], reason="audit")
    assert (runs.ingest().commits, loaded.rows("orders")[0]) == (1, (1, 1, "new"))

    runs.job("resume", tables=["orders"])
    assert (runs.ingest().commits, loaded.rows("orders")[0]) == (1, (1, 2, "paid"))
