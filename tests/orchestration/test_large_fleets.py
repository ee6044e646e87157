"""What goes wrong only when tables are many. benchmarks/fleet.py measures the time and the memory."""

import dagster as dg
import psutil
import pytest

from dagster_lakewright.local.runs import LocalRuns, RunFailedError
from lakewright.config.project import load_project
from lakewright.project import Project
from tests.orchestration.shop import DEFAULTS, Shop


def fleet(folder, count, **settings):
    tables = {f"t{n}": {"sources": {"drops": {"files": f"changes/t{n}/*.csv"}}} for n in range(count)}
    shop = Shop(folder)
    shop.configure(tables=tables, **settings)
    return shop


@pytest.mark.slow
def test_one_step_ingests_a_thousand_tables_and_the_idle_ones_leave_no_trace(tmp_path, instance):
    shop, busy = fleet(tmp_path, 1000), {f"t{n}" for n in range(25, 1000, 50)}
    for table in busy:
        shop.change(table, "1.csv", (1, 1, "new"))
    shop.change("t0", "1.csv", ("", 1, "no key"))

    with pytest.raises(RunFailedError, match="t0: "):
        LocalRuns(load_project(shop.file), instance).ingest()

    assert {key.path[0] for key in instance.all_asset_keys()} == busy
    assert {path.parent.parent.name for path in tmp_path.glob("lake/*/.hoodie/hoodie.properties")} == busy
    (run,) = instance.get_runs()
    assert len(instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_START)) == 1
    assert len(instance.all_logs(run.run_id)) < 3 * len(busy)


@pytest.mark.slow
def test_the_one_table_that_has_stopped_archiving_is_flagged_and_shrinks_after_its_rollback(tmp_path):
    shop = fleet(tmp_path, 3, defaults=DEFAULTS | {"timeline_commits": 2})
    with Project.open(shop.file) as project:
        for seq in range(6):
            for table in project.config.tables:
                shop.change(table, f"{seq}.csv", (1, seq, "new"))
            list(project.ingest_many())
            if seq == 0:
                dead = shop.plant_inflight("t1")
        for table in project.config.tables:
            project.upkeep(table).auto(["archive"])

        flagged = {status.table: status.failing for status in project.monitor.sweep() if not status.passed}

        assert {table: checks["stuck_instant"].instant for table, checks in flagged.items()} == {"t1": dead}
        assert [health.timeline_length for health in project.health_of_tables().values()] == [2, 7, 2]
        project.upkeep("t1").auto()
        assert project.health("t1").timeline_length <= 3


@pytest.mark.slow
def test_a_process_that_cycles_through_tables_holds_no_more_files_after_the_first_round(tmp_path):
    shop, process, held = fleet(tmp_path, 300), psutil.Process(), []
    with Project.open(shop.file) as project:
        for cycle in range(4):
            shop.change(f"t{cycle}", "1.csv", (1, 1, "new"))
            assert len(list(project.ingest_many(workers=1))) == 1
            held.append(process.num_fds())

    assert max(held) < held[0] + 5
