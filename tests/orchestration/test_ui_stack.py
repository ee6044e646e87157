"""`lakewright ui` with its daemon, through faults. The tests share one stack, and each has a table of its own."""

import re
import signal
import subprocess
from contextlib import closing, contextmanager

import psutil
import pytest

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase
from lakewright.control.leases import TableLeases
from tests.orchestration.shop import RARELY, Shop
from tests.orchestration.stack import LAKEWRIGHT, Stack, eventually, free_port

pytestmark = pytest.mark.stack

_IN_WINDOWS = ("failed", "terminated", "killed", "crashed", "stopped")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    windows = {f"{table}_window": {"cron": RARELY, "tables": [table]} for table in _IN_WINDOWS}
    shop = Shop(tmp_path_factory.mktemp("ui"), tables=(*_IN_WINDOWS, "stuck", "backfilled"), windows=windows)
    for table in (*_IN_WINDOWS, "stuck"):
        shop.export(table, "a.csv", (1, 1, "new"))
        shop.load(table)
        shop.change(table, "1.csv", (1, 2, "paid"))
        shop.ingest(table)
    for number in range(40):
        shop.export("backfilled", f"part {number:02}.csv", (number, 1, "new"))
    return shop


@pytest.fixture(scope="module")
def ui(shop):
    with Stack("ui", "--project", shop.file) as stack:
        yield stack


@contextmanager
def window_under_way(ui, shop, table):
    """Launch the table's window, and keep it waiting for a slow writer. Gives the run's id and its process."""
    with closing(ControlDatabase(None, shop.folder)) as database:
        leases = TableLeases(database, table, str((shop.folder / "lake" / table).resolve()), Clock())
        with leases.writing("a slow writer", print):
            run_id = ui.launch(f"{table}_window")
            holder = eventually(leases.paused_by, "the window to pause the table")
            pid = int(re.search(r"process (\d+)", holder)[1])
            (process,) = (process for process in ui.processes() if process.pid == pid)
            yield run_id, process


def assert_writers_are_back(ui, shop, table):
    shop.change(table, "2.csv", (1, 3, "shipped"))
    assert ui.outcome(ui.launch("__ASSET_JOB", assetSelection=[{"path": [table]}])) == "SUCCESS"
    assert shop.rows(table) == [(1, 3, "shipped")]


def test_a_backfill_loads_a_table_with_many_chunks_to_a_commit(ui, shop):
    load = ["backfilled", "initial_load"]
    chunks = eventually(lambda: ui.asset(load, "partitionKeys")["partitionKeys"], "the chunks to become partitions")
    launch = """mutation($params: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $params) {
        ... on LaunchBackfillSuccess { backfillId } ... on Error { message } } }"""
    status = "query($id: String!) { partitionBackfillOrError(backfillId: $id) { ... on PartitionBackfill { status } } }"

    backfill = ui.query(launch, params={"assetSelection": [{"path": load}], "partitionNames": chunks})["backfillId"]

    eventually(lambda: ui.query(status, id=backfill)["status"] != "REQUESTED", "the backfill to end", 180)
    assert ui.query(status, id=backfill)["status"] == "COMPLETED_SUCCESS"
    assert shop.rows("backfilled") == [(number, 1, "new") for number in range(40)]
    assert len(shop.instants("backfilled")) == 2


def test_a_stuck_instant_turns_the_check_red_and_cleaning_turns_it_green(ui, shop):
    shop.plant_inflight("stuck")
    eventually(lambda: ui.check_status("stuck") == "FAILED", "the check to turn red")
    assert ui.check_status("failed") == "SUCCEEDED"

    assert ui.outcome(ui.launch("clean")) == "SUCCESS"

    eventually(lambda: ui.check_status("stuck") == "SUCCEEDED", "the check to turn green")


def test_writers_come_back_after_a_window_fails(ui, shop):
    repair = shop.damage_logs("failed")

    assert ui.outcome(ui.launch("failed_window")) == "FAILURE"

    assert shop.paused_by("failed") is None
    repair()
    assert_writers_are_back(ui, shop, "failed")


def test_writers_come_back_after_a_window_is_terminated(ui, shop):
    with window_under_way(ui, shop, "terminated") as (run_id, _):
        ui.terminate(run_id)
        assert ui.outcome(run_id) == "CANCELED"

    assert shop.paused_by("terminated") is None
    assert_writers_are_back(ui, shop, "terminated")


def test_writers_come_back_after_a_window_is_killed(ui, shop):
    with window_under_way(ui, shop, "killed") as (run_id, process):
        process.kill()
        assert ui.outcome(run_id) == "FAILURE"

    assert shop.paused_by("killed"), "nothing was left to release the pause, so it has to expire"
    assert_writers_are_back(ui, shop, "killed")


def test_a_crash_of_the_whole_stack_blocks_neither_the_writers_nor_the_next_window(ui, shop):
    with window_under_way(ui, shop, "crashed") as (run_id, _):
        ui.kill()

    ui.start()

    assert ui.outcome(ui.launch("crashed_window")) == "SUCCESS"
    assert ui.status(run_id) == "FAILURE"
    assert shop.rows("crashed", "read_optimized") == [(1, 2, "paid")]
    assert_writers_are_back(ui, shop, "crashed")


def test_sigint_during_a_window_resumes_the_writers_and_leaves_no_process(ui, shop):
    with window_under_way(ui, shop, "stopped"):
        processes = ui.processes()
        assert ui.stop(signal.SIGINT) == 0

    assert shop.paused_by("stopped") is None
    assert [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []


def test_a_bad_project_file_is_an_error_with_no_traceback(tmp_path):
    shop = Shop(tmp_path, windows={"clean": {"cron": RARELY}})
    command = [LAKEWRIGHT, "ui", "--project", shop.file, "--port", str(free_port())]

    done = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert done.returncode == 1
    assert "window 'clean'" in done.stderr
    assert "Traceback" not in done.stderr
