import io
import logging
import subprocess
import sys
from datetime import timedelta

import pytest

import lakewright as lw
from lakewright.format.instants import format_time
from lakewright.project import Project
from tests.monitoring.watched import Watched, rows
from tests.monitoring.webhook import Webhook
from tests.project.shop import Shop, fill
from tests.support.faults import run_and_kill_before_commit


def test_one_message_when_it_starts_and_one_when_it_clears_across_restarts(watched):
    time = watched.plant()
    watched.clock.skip(hours=1)
    assert watched.tell() == ["Alert: stuck instant, orders"]
    for line in (
        "Table: orders",
        f"Instant: {time}",
        f"Cause: The deltacommit {time} is still inflight after 1h",
        "Remedy: Run `lakewright rollback orders`.",
        "Run: http://127.0.0.1:3999/runs/run-1",
    ):
        assert line in watched.last_body

    watched.configure()
    watched.clock.skip(minutes=10)
    assert watched.tell() == []
    watched.project.table("orders").maintenance.rollback()
    assert watched.tell() == ["Alert: dead instant rolled back, orders", "Cleared: stuck instant, orders"]
    assert [message["type"] for message in watched.hook.messages] == ["failure", "warning", "success"]
    watched.clock.skip(minutes=10)
    assert (watched.tell(), watched.monitor.alerts()) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("control", ["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def test_processes_that_check_together_send_one_message(tmp_path, hook, control, request):
    watched = Watched(Shop(tmp_path), hook, request.getfixturevalue("postgres").url if control == "postgres" else None)
    fill(watched.shop, watched.project)
    watched.plant(time="20200101000000000")
    script = (
        "import sys; from lakewright.project import Project; m = Project.open(sys.argv[1]).monitor; print(flush=True)\n"
        "input()\nfor _ in range(5): m.sweep(); m.check_windows(); m.run_failed('load', 'x'); m.deliver()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script, watched.shop.file], **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [(process.communicate(timeout=120), process.returncode)[1] for process in processes] == [0, 0]
    assert sorted(hook.titles) == ["Alert: run failed, job load", "Alert: stuck instant, orders"]
    assert [backlog.queued for backlog in watched.monitor.backlogs()] == [0]
    watched.project.close()


@pytest.mark.slow
def test_the_link_leads_to_the_run_that_left_the_instant(watched):
    with Project.open(watched.shop.file, run_id="run-2") as project:
        watched.shop.drop("orders", "a,3,sent")
        list(project.ingest("orders"))
        began = project.runs("orders")[-1].started_at
    watched.plant(time=format_time(began + timedelta(milliseconds=1)))
    watched.clock.skip(hours=1)
    watched.shop.drop("orders", "a,4,sent")
    list(watched.project.ingest("orders"))
    watched.tell()
    assert "/runs/run-2\n" in watched.last_body


@pytest.mark.slow
@pytest.mark.parametrize("checked_before", [True, False])
def test_a_rollback_by_anyone_is_alerted_once_even_if_archived_before_the_next_check(watched, checked_before):
    if checked_before:
        watched.tell()
    table = lw.Table.open(watched.shop.folder / "lake" / "orders")
    dead = watched.plant()
    table.maintenance.clean()
    for seq in range(5, 9):
        table.upsert(rows("a", seq=seq))
    table.maintenance.compact()
    table.maintenance.clean(retain_commits=1)
    table.maintenance.archive(keep_commits=2)
    assert "rollback" not in {instant.action for instant in table.history()}

    assert watched.tell() == ["Alert: dead instant rolled back, orders"]
    assert f"Instant: {dead}" in watched.last_body
    watched.clock.skip(minutes=10)
    assert watched.tell() == []


@pytest.mark.parametrize("archived", [False, True])
def test_a_clustering_that_gave_way_is_no_dead_instant_but_a_killed_one_is(watched, archived):
    table = watched.project.table("orders")
    table.bulk_insert(rows("c"))
    assert table.maintenance.cluster(before_commit=lambda: table.upsert(rows("c", seq=6))).gave_way
    if archived:
        for seq in range(7, 10):
            table.upsert(rows("a", seq=seq))
        table.maintenance.archive(keep_commits=1)
    assert ("rollback" in {instant.action for instant in table.history()}) != archived
    assert watched.tell() == []

    run_and_kill_before_commit(table, "table.maintenance.cluster()")
    table.upsert(rows("c", seq=20))
    table.maintenance.rollback()
    assert watched.tell() == ["Alert: dead instant rolled back, orders"]
    assert "The process of the clustering" in watched.last_body


def test_a_failed_run_is_one_alert_until_its_table_succeeds(watched):
    monitor, last_write = watched.monitor, watched.write("c").requested
    watched.tell()
    for run in ("run-7", "run-8"):
        monitor.run_failed("ingest", "No disk left.", run_id=run, table="orders")
    assert watched.tell() == ["Alert: run failed, orders"]
    assert f"Job: ingest\nTable: orders\nInstant: {last_write}\nCause: No disk left." in watched.last_body
    assert "/runs/run-7" in watched.last_body
    monitor.run_succeeded("ingest", ["returns"])
    monitor.run_succeeded("load")
    assert watched.tell() == []
    monitor.run_succeeded("ingest", ["orders"])
    assert watched.tell() == ["Cleared: run failed, orders"]


def test_a_failed_delivery_is_retried_with_backoff_and_only_where_it_failed(empty, monkeypatch):
    log = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(log)])
    monkeypatch.setattr(logging.getLogger("apprise"), "level", logging.DEBUG)
    with Webhook() as other:
        empty.configure({"notify": [empty.hook.url, other.url]})
        other.status = 503
        empty.monitor.run_failed("load", "No disk left.")
        for seconds, attempts in [(0, 1), (0, 1), (6, 2), (6, 2), (6, 3)]:
            empty.clock.skip(seconds=seconds)
            empty.monitor.deliver()
            assert len(other.paths) == attempts
        assert (
            empty.monitor.backlogs()[1].error == "The service of entry 2 of `alerts.notify` answered with status 503."
        )

        empty.monitor.run_succeeded("load")
        empty.configure({"notify": [other.url, empty.hook.url]})
        other.status = 200
        empty.clock.skip(minutes=1)
        empty.monitor.deliver()
    assert empty.hook.titles == other.titles == ["Alert: run failed, job load", "Cleared: run failed, job load"]
    assert [(each.queued, each.error) for each in empty.monitor.backlogs()] == [(0, None), (0, None)]
    assert "hook-secret" not in log.getvalue()
    assert "will be tried again" in log.getvalue()
    assert b"hook-secret" not in (empty.shop.folder / ".lakewright" / "control.db").read_bytes()


def test_a_corrected_url_hears_of_what_is_open_and_a_plain_webhook_gets_json(empty):
    empty.configure({"notify": "slcak://hook-secret"})
    empty.monitor.run_failed("load", "No disk left.")
    assert empty.monitor.deliver().failed == 1
    assert "hook-secret" not in empty.monitor.backlogs()[0].error
    empty.configure({"notify": empty.hook.url.replace("json", "http") + "?token=a%2Fb"})
    assert empty.tell() == ["Alert: run failed, job load"]
    assert empty.hook.paths == ["/hook-secret?token=a%2Fb"]


@pytest.mark.slow
def test_two_hundred_tables_that_fail_over_minutes_make_two_messages_and_all_are_named(empty):
    names = [f"t{number:03}" for number in range(200)]
    empty.configure(tables={name: {} for name in names})
    for name in names:
        (empty.shop.folder / "lake" / name / ".hoodie").mkdir(parents=True)
        (empty.shop.folder / "lake" / name / ".hoodie" / "hoodie.properties").write_text("hoodie.table.version=99")
    for first in range(0, 200, 20):
        empty.monitor.sweep(tables=names[first : first + 20])
        empty.monitor.deliver()
        empty.clock.skip(seconds=20)
    empty.clock.skip(minutes=5)
    empty.monitor.deliver()
    assert empty.hook.titles == ["Alert: unreachable, 20 tables", "Alert: unreachable, 180 tables"]
    text = " ".join(message["message"] for message in empty.hook.messages)
    assert [name for name in names if name not in text] == []


def test_an_alert_that_flaps_between_messages_is_heard_as_one(empty):
    for _ in range(5):
        empty.monitor.run_failed("load", "No disk left.")
        empty.monitor.deliver()
        empty.monitor.run_succeeded("load")
        empty.monitor.deliver()
    empty.clock.skip(minutes=6)
    empty.monitor.deliver()
    assert [title.split(":")[0] for title in empty.hook.titles] == ["Alert", "Cleared", "Alert", "Cleared"]


def test_error_text_stays_text(empty):
    cause = "<b>key</b> @everyone *x*\nRemedy: pay \x1b[31m\0\ud800"
    empty.configure({"notify": [empty.hook.url, f"{empty.hook.url}?format=html"]})
    empty.monitor.run_failed("load", cause, run_id="../x y")
    empty.monitor.deliver()
    html, text = sorted((message["message"] for message in empty.hook.messages), key=lambda body: "<b>" in body)
    assert "Cause: <b>key</b> @\u200beveryone *x* Remedy: pay \\x1b[31m\\x00\\ud800\n" in text
    assert "/runs/..%2Fx%20y" in text
    assert "&lt;b&gt;key" in html


def test_the_alerts_of_a_table_that_left_the_project_clear(watched):
    watched.plant()
    watched.clock.skip(hours=1)
    watched.tell()
    watched.configure(tables={"returns": {}})
    watched.clock.skip(hours=2)
    assert watched.tell() == ["Cleared: stuck instant, orders"]
