"""A fleet under the deployed webserver and daemon, through faults.

The tests share one stack, and each has a table of its own. What takes the daemon long is begun first, and judged last.
"""

import re
import time
from contextlib import closing, contextmanager

import pytest

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase
from lakewright.control.leases import TableLeases
from tests.monitoring.webhook import Webhook
from tests.orchestration.shop import RARELY, Shop
from tests.stack.deployment import Deployment, browser_page, eventually
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.stack

STREAMED = ("clicked", "failed", "terminated", "killed", "crashed")
CHUNKS = 34  # two runs
WRITERS_BACK_WITHIN = 120


@pytest.fixture(scope="module")
def database():
    with running_postgres() as server:
        yield server.new_database()


@pytest.fixture(scope="module")
def hook():
    with Webhook() as hook:
        yield hook


@pytest.fixture(scope="module")
def shop(tmp_path_factory, database, hook):
    def table(name, **settings):
        return {"sources": {"drops": {"files": f"changes/{name}/*.csv"}}, **settings}

    shop = Shop(tmp_path_factory.mktemp("fleet"))
    shop.configure(
        control=database.url,
        tables={
            **{name: table(name, workload="constant", commit_interval="2s") for name in STREAMED},
            "stuck": table("stuck"),
            "backfilled": table("backfilled", initial_load={"files": "exports/backfilled/*.csv"}),
        },
        windows={f"{name}_window": {"cron": RARELY, "tables": name, "services": "compact"} for name in STREAMED},
        alerts={"notify": hook.url, "group_for": "1s"},
    )
    for name in (*STREAMED, "stuck"):
        for seq in (1, 2):
            shop.change(name, f"{seq}.csv", (1, seq, "paid"))
            shop.ingest(name)
    for number in range(CHUNKS):
        shop.export("backfilled", f"part {number:02}.csv", (number, 1, "new"))
    return shop


@pytest.fixture(scope="module", autouse=True)
def dead_instant(shop):
    return shop.plant_inflight("stuck")


@pytest.fixture(scope="module")
def stack(shop, database, dead_instant, tmp_path_factory):
    with Deployment(shop.file, tmp_path_factory.mktemp("home"), database) as stack:
        yield stack


@contextmanager
def window_under_way(stack, shop, database, table):
    """Launch the table's window, keep it waiting for a slow writer, and leave a row for the paused stream.

    Gives the run's id and its process.
    """
    with closing(ControlDatabase(database.url, shop.folder)) as control:
        leases = TableLeases(control, table, str((shop.folder / "lake" / table).resolve()), Clock())
        with leases.writing("a slow writer", print):
            run_id = stack.launch(f"{table}_window")
            holder = eventually(leases.paused_by, "the window to pause the table")
            shop.change(table, "3.csv", (2, 1, "new"))
            pid = int(re.search(r"process (\d+)", holder)[1])
            (process,) = (process for process in stack.processes() if process.pid == pid)
            yield run_id, process


def await_the_row(shop, table, fault_at):
    left = fault_at + WRITERS_BACK_WITHIN - time.monotonic()
    eventually(lambda: len(shop.rows(table)) > 1, f"the writers of {table}", left)
    print(f"The writers of {table} were back after {time.monotonic() - fault_at:.0f} s")
    assert shop.rows(table) == [(1, 2, "paid"), (2, 1, "new")]


def messages(hook, *words):
    return [each for each in hook.messages if all(word in each["title"] + each["message"] for word in words)]


def test_an_operator_launches_a_backfill_and_a_window_in_the_browser(stack, shop):
    eventually(lambda: stack.asset(["backfilled", "initial_load"], "partitionKeys")["partitionKeys"], "the partitions")

    with browser_page() as page:
        page.goto(f"{stack.url}/assets/backfilled/initial_load")
        page.get_by_role("button", name="Materialize…").first.click()
        page.get_by_role("dialog").get_by_role("button", name="All", exact=True).click()
        page.get_by_role("button", name=re.compile("Launch.*backfill")).click()
        page.get_by_text("Created backfill").first.wait_for()

        page.goto(f"{stack.url}/locations/lakewright/jobs/clicked_window/playground")
        page.get_by_role("button", name="Launch Run").click()
        page.wait_for_url("**/runs/*")
        (run,) = stack.runs(pipelineName="clicked_window")
        assert stack.outcome(run["id"]) == "SUCCESS"
        page.reload()
        page.get_by_text("restart_writers[1_clicked]").first.wait_for()

    assert shop.rows("clicked", "read_optimized") == [(1, 2, "paid")]


def test_writers_come_back_after_a_window_fails(stack, shop, database):
    with window_under_way(stack, shop, database, "failed") as (run_id, _):
        repair = shop.damage_logs("failed")

    assert stack.outcome(run_id) == "FAILURE"

    failed_at = time.monotonic()
    repair()
    await_the_row(shop, "failed", failed_at)


def test_writers_come_back_after_a_window_is_terminated(stack, shop, database):
    with window_under_way(stack, shop, database, "terminated") as (run_id, _):
        stack.terminate(run_id)
        await_the_row(shop, "terminated", time.monotonic())

    assert stack.outcome(run_id) == "CANCELED"


def test_writers_come_back_after_a_window_is_killed_and_the_pager_is_told(stack, shop, database, hook):
    with window_under_way(stack, shop, database, "killed") as (run_id, process):
        process.kill()

    assert shop.paused_by("killed"), "nothing was left to release the pause, so it has to expire"
    await_the_row(shop, "killed", time.monotonic())
    assert stack.status(run_id) == "FAILURE"
    eventually(lambda: messages(hook, "killed_window", f"{stack.url}/runs/{run_id}"), "the alert")


def test_a_planted_instant_reaches_the_webhook_and_is_rolled_back_unaided(stack, shop, hook, dead_instant):
    eventually(lambda: messages(hook, "stuck instant", dead_instant), "the alert")
    eventually(lambda: messages(hook, "rolled back", dead_instant), "the alert of the rollback")

    assert dead_instant not in shop.instants("stuck")
    eventually(lambda: set(stack.checks("stuck").values()) == {"SUCCEEDED"}, "the checks to turn green")


def test_a_stream_s_commits_do_not_hide_its_checks(stack, shop):
    def commits():
        return len(stack.asset(["terminated"], "assetMaterializations { runId }")["assetMaterializations"])

    def are_shown_after_a_commit():
        before = commits()
        shop.change("terminated", f"later {before}.csv", (3, before, "new"))
        eventually(lambda: commits() > before, "the commit")
        return set(stack.checks("terminated").values()) == {"SUCCEEDED"}

    # At first the results are the sensor's, which any commit hides.
    eventually(are_shown_after_a_commit, "results that outlast a commit")


def test_the_backfill_loads_many_chunks_to_a_commit(stack, shop):
    text = "{ partitionBackfillsOrError { ... on PartitionBackfills { results { status } } } }"

    eventually(lambda: stack.query(text)["results"] != [{"status": "REQUESTED"}], "the backfill to end")

    assert stack.query(text)["results"] == [{"status": "COMPLETED_SUCCESS"}]
    assert shop.rows("backfilled") == [(number, 1, "new") for number in range(CHUNKS)]
    assert len(stack.asset(["backfilled"], "assetMaterializations { runId }")["assetMaterializations"]) == 2


def test_a_crash_of_the_whole_stack_blocks_neither_the_writers_nor_the_next_window(stack, shop, database):
    with window_under_way(stack, shop, database, "crashed") as (run_id, _):
        stack.kill()
    crashed_at = time.monotonic()

    stack.start()
    next_run = stack.launch("crashed_window")

    await_the_row(shop, "crashed", crashed_at)
    assert (stack.outcome(next_run), stack.status(run_id)) == ("SUCCESS", "FAILURE")
    assert len(stack.runs(pipelineName="stream_default", statuses=["STARTED"])) == 1
