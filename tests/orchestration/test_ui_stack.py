"""`lakewright ui` with its daemon, through faults. The tests share one stack, and each has a table of its own."""

import re
import signal
from contextlib import closing, contextmanager

import psutil
import pytest

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase
from lakewright.control.leases import TableLeases
from tests.orchestration.shop import RARELY, Shop
from tests.orchestration.stack import Stack, eventually

pytestmark = pytest.mark.stack

_IN_WINDOWS = ("failed", "terminated", "killed", "crashed", "stopped")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    windows = {f"{table}_window": {"cron": RARELY, "tables": [table]} for table in _IN_WINDOWS}
    shop = Shop(tmp_path_factory.mktemp("ui"), tables=(*_IN_WINDOWS, "stuck", "idle", "backfilled"), windows=windows)
    for table in (*_IN_WINDOWS, "stuck", "idle"):
        shop.export(table, "a.csv", (1, 1, "new"))
        shop.load(table)
        shop.change(table, "1.csv", (1, 2, "paid"))
        shop.ingest(table)
    for number in range(40):
        shop.export("backfilled", f"part {number:02}.csv", (number, 1, "new"))
    shop.change("backfilled", "1.csv", (0, 2, "paid"))
    return shop


@pytest.fixture(scope="module")
def ui(shop):
    with Stack("ui", "--project", shop.file) as stack:
        yield stack


@pytest.fixture(scope="module", autouse=True)
def backfill(ui):
    """What "Materialize all" sends. Launched first, since the daemon moves a backfill on only twice a minute."""
    loads = [[table, "initial_load"] for table in ("backfilled", "idle")]
    eventually(lambda: all(ui.asset(load, "partitionKeys")["partitionKeys"] for load in loads), "the partitions")
    text = """mutation($params: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $params) {
        ... on LaunchBackfillSuccess { backfillId } ... on Error { message } } }"""
    assets = [{"path": path} for path in (*loads, ["backfilled"], ["idle"])]
    return ui.query(text, params={"assetSelection": assets, "allPartitions": True})["backfillId"]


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


def assert_writers_are_back(shop, table):
    assert shop.paused_by(table) is None
    shop.change(table, "2.csv", (1, 3, "shipped"))
    shop.ingest(table)
    assert shop.rows(table) == [(1, 3, "shipped")]


def test_a_stuck_instant_turns_the_check_red_and_cleaning_turns_it_green(ui, shop):
    shop.plant_inflight("stuck")
    eventually(lambda: ui.check_status("stuck") == "FAILED", "the check to turn red")
    assert ui.check_status("failed") == "SUCCEEDED"

    assert ui.outcome(ui.launch("clean", solidSelection=["clean__stuck"])) == "SUCCESS"

    eventually(lambda: ui.check_status("stuck") == "SUCCEEDED", "the check to turn green")


def test_writers_come_back_after_a_window_fails(ui, shop):
    repair = shop.damage_logs("failed")

    assert ui.outcome(ui.launch("failed_window")) == "FAILURE"

    repair()
    assert_writers_are_back(shop, "failed")


def test_writers_come_back_after_a_window_is_terminated(ui, shop):
    with window_under_way(ui, shop, "terminated") as (run_id, _):
        ui.terminate(run_id)
        assert ui.outcome(run_id) == "CANCELED"

    assert_writers_are_back(shop, "terminated")


def test_writers_come_back_after_a_window_is_killed(ui, shop):
    with window_under_way(ui, shop, "killed") as (run_id, process):
        process.kill()
        assert ui.outcome(run_id) == "FAILURE"

    assert shop.paused_by("killed"), "nothing was left to release the pause, so it has to expire"
    shop.change("killed", "2.csv", (1, 3, "shipped"))
    assert ui.outcome(ui.launch("ingest", assetSelection=[{"path": ["killed"]}])) == "SUCCESS"
    assert shop.rows("killed") == [(1, 3, "shipped")]


def test_a_backfill_loads_many_chunks_to_a_commit_then_ingests_and_repeats_nothing(ui, shop, backfill):
    text = "query($id: String!) { partitionBackfillOrError(backfillId: $id) { ... on PartitionBackfill { status } } }"

    eventually(lambda: ui.query(text, id=backfill)["status"] != "REQUESTED", "the backfill to end", 300)

    assert ui.query(text, id=backfill)["status"] == "COMPLETED_SUCCESS"
    assert shop.rows("backfilled") == [(0, 2, "paid"), *((number, 1, "new") for number in range(1, 40))]
    materializations = ui.asset(["backfilled"], "assetMaterializations { runId }")["assetMaterializations"]
    assert len(shop.instants("backfilled")) == len(materializations) == 3
    assert len(shop.instants("idle")) == 2, "it was loaded and ingested before the backfill"


def test_a_crash_of_the_whole_stack_blocks_neither_the_writers_nor_the_next_window(ui, shop):
    with window_under_way(ui, shop, "crashed") as (run_id, _):
        ui.kill()

    ui.start()

    assert ui.outcome(ui.launch("crashed_window")) == "SUCCESS"
    assert ui.status(run_id) == "FAILURE"
    assert len(ui.runs(tags=[{"key": "lakewright/job", "value": "crashed_window"}])) == 2, "so it had to queue"
    assert shop.rows("crashed", "read_optimized") == [(1, 2, "paid")]
    assert_writers_are_back(shop, "crashed")


def test_sigint_during_a_window_resumes_the_writers_and_leaves_no_process(ui, shop):
    with window_under_way(ui, shop, "stopped"):
        processes = ui.processes()
        assert ui.stop(signal.SIGINT) == 0

    assert_writers_are_back(shop, "stopped")
    assert [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
