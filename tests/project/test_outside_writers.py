"""A window's hooks. Each of those here notes its call in a file beside the project."""

import os
import signal
import subprocess
import sys
from datetime import timedelta

import dagster as dg
import psutil
import pytest

import lakewright as lw
from dagster_lakewright import build_definitions
from lakewright.project import Project
from tests.control.clocks import wait_until
from tests.project.shop import statuses

STOP = ["sh", "-c", 'echo "stop $1 $LAKEWRIGHT_WINDOW" >> calls', "sh", "{table}; touch obeyed"]
RESTART = ["sh", "-c", 'echo starting && test ! -e broken && echo "restart $LAKEWRIGHT_TABLE" >> calls']
CALLS = ["stop orders; touch obeyed nightly", "restart orders"]
HANGING_WINDOW = """
import sys, time
from lakewright.project import Project
run = Project.open(sys.argv[1]).window_run("nightly")
run.pause("orders", lambda step: None)
print(flush=True)
time.sleep(120)
"""


def configure(shop, **hooks):
    writers = {"stop": STOP, "restart": RESTART, "tables": "orders", **hooks}
    window = {"cron": "0 0 29 2 *", "services": ["compact"], "outside_writers": writers}
    shop.configure(windows={"nightly": window})
    return Project.open(shop.file)


def calls(shop):
    file = shop.folder / "calls"
    return file.read_text().splitlines() if file.exists() else []


def is_compacted(project, table):
    return statuses(project.table(table), view="read_optimized")["a"] == "paid"


def alerts(project):
    project.monitor.check_windows()
    return project.monitor.alerts()


def supervisor_of(process):
    (supervisor,) = (child for child in psutil.Process(process).children() if "supervisor" in " ".join(child.cmdline()))
    return supervisor


@pytest.fixture
def filled(shop, project):
    shop.drop("orders", "a,2,paid")
    assert len([*project.load("orders"), *project.ingest("orders")]) == 2


@pytest.mark.usefixtures("filled")
class TestAWindow:
    def test_it_runs_the_services_between_the_hooks(self, shop):
        (shop.folder / "jobs.py").write_text("def start(table):\n    print('restart', table, file=open('calls', 'a'))")
        seen = {}
        with configure(shop, restart="jobs:start") as project:
            report = project.run_window("nightly", lambda step: seen.setdefault(step[:23], calls(shop)))
            assert (report.failures, is_compacted(project, "orders"), alerts(project)) == ({}, True, [])
        assert (seen["orders: Running compact"], calls(shop)) == (CALLS[:1], CALLS)
        assert not (shop.folder / "obeyed").exists()

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("hooks", "cause"),
        [
            ({"stop": ["sh", "-c", "exit 3", "hunter2"]}, "ended with status 3"),
            ({"stop": ["sh", "-c", "sleep 60"], "timeout": "1s"}, "did not end within its `timeout`"),
        ],
    )
    def test_a_failed_stop_means_no_services_on_that_table(self, shop, hooks, cause):
        with configure(shop, **hooks) as project:
            error = project.run_window("nightly").failures["orders"]
            assert not is_compacted(project, "orders")
            assert (project.paused_by("orders"), calls(shop)) == (None, ["restart orders"])
        assert isinstance(error, lw.HookError)
        assert f"not stopped, so no service was run. The `stop` hook {cause}" in str(error)
        assert "hunter2" not in str(error)

    @pytest.mark.slow
    def test_a_failed_service_is_followed_by_the_restart(self, shop):
        with configure(shop) as project:
            run = project.window_run("nightly")
            run.pause("orders", print)
            shop.damage_a_log_file("orders")
            with pytest.raises(lw.CorruptTableError):
                run.run_services("orders", print)
        assert calls(shop) == CALLS

    @pytest.mark.slow
    def test_a_failed_restart_is_alerted_until_dagster_has_made_it(self, shop):
        (shop.folder / "broken").touch()
        with configure(shop) as project:
            definitions, instance = build_definitions(shop.file), dg.DagsterInstance.ephemeral()
            result = definitions.resolve_job_def("nightly").execute_in_process(instance=instance, raise_on_error=False)
            assert [key.partition("[")[0] for key in result.get_failed_step_keys()] == ["restart_writers"]
            (alert,) = (each for each in alerts(project) if each.kind == "restart_failed")
            assert (alert.table, project.paused_by("orders")) == ("orders", None)
            assert "The `restart` hook ended with status 1" in alert.cause
            assert (project.owed_restarts(), project.owed_restarts(timedelta(hours=1))) == (["orders"], [])

            (shop.folder / "broken").unlink()
            assert definitions.resolve_job_def("restart_outside_writers").execute_in_process(instance=instance).success
            assert calls(shop) == CALLS
            assert "restart_failed" not in [each.kind for each in alerts(project)]

    @pytest.mark.slow
    def test_the_restart_follows_a_kill_of_its_whole_process_group(self, shop):
        configure(shop)
        command = [sys.executable, "-c", HANGING_WINDOW, shop.file]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        ) as window:
            window.stdout.readline()
            before = calls(shop)
            window.stdout.close()
            os.killpg(window.pid, signal.SIGKILL)
        wait_until(lambda: calls(shop) == CALLS)
        assert before == CALLS[:1]

    @pytest.mark.slow
    def test_no_service_runs_once_a_termination_has_restarted_them(self, shop):
        with configure(shop) as project:
            run = project.window_run("nightly")
            run.pause("orders", print)
            supervisor_of(os.getpid()).terminate()
            wait_until(lambda: calls(shop) == CALLS)
            with pytest.raises(lw.RetryableError, match="restarted before the window's work"):
                run.run_services("orders", print)
            assert not is_compacted(project, "orders")

    @pytest.mark.slow
    def test_the_restart_is_still_owed_when_its_supervisor_has_died(self, shop, clock):
        with configure(shop) as project, Project.open(shop.file, clock=clock) as later:
            run = project.window_run("nightly")
            run.pause("orders", print)
            supervisor_of(os.getpid()).kill()
            assert project.owed_restarts() == []
            clock.catch_up()
            clock.sleep(31)
            assert later.owed_restarts() == ["orders"]
            assert "has died" in alerts(later)[0].cause

            run.resume("orders", print)
            assert (calls(shop), alerts(later)) == (CALLS, [])


@pytest.mark.parametrize(
    ("hooks", "problem"),
    [
        ({"stop": "kubectl --token hunter2"}, "stop: give module:function, or a command as a list"),
        ({"restart": []}, "restart: give module:function"),
        ({"tables": ["order"]}, "is not a table of this window"),
    ],
)
def test_a_wrong_hook_is_refused(shop, hooks, problem):
    with pytest.raises(lw.ConfigError, match=problem) as refusal:
        configure(shop, **hooks)
    assert "hunter2" not in str(refusal.value)
