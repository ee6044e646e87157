"""What only a real process shows: signals, pipes, terminals and imports."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase
from lakewright.control.leases import TableLeases
from lakewright.project import Project
from tests.control.clocks import SteppedClock, wait_until
from tests.project.shop import statuses

MAIN = "from lakewright.cli.main import main; main()"


@contextmanager
def started(*arguments, python=(), **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen([sys.executable, *python, "-c", MAIN, *map(str, arguments)], text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def seconds_until_an_ingest_commits(shop):
    shop.drop("orders", "b,2,paid")
    clock = SteppedClock()
    with Project.open(shop.file, clock=clock) as writer:
        assert len(list(writer.ingest("orders"))) == 1
        assert statuses(writer.table("orders")) == {"a": "paid", "b": "paid"}
    return clock.seconds_passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sent", "status", "outcome"),
    [(signal.SIGTERM, 143, "interrupted"), (signal.SIGINT, 130, "interrupted"), (signal.SIGKILL, -9, "lost")],
)
def test_writers_come_back_after_a_window_is_stopped(shop, project, sent, status, outcome):
    location = os.path.realpath(project.table_config("orders").location)
    orders = TableLeases(ControlDatabase(None, shop.folder), "orders", location, Clock())
    # A write under way keeps the window in its pause until the signal comes.
    with orders.writing("ingest", print), started("window", "nightly", "--project", shop.file) as window:
        wait_until(lambda: project.paused_by("orders"))
        window.send_signal(sent)
        assert (window.communicate(timeout=60), window.returncode) == (("", ""), status)

    waited = seconds_until_an_ingest_commits(shop)

    assert 0 < waited <= 30 if sent == signal.SIGKILL else waited == 0
    later = SteppedClock()
    later.sleep(60)
    with Project.open(shop.file, clock=later) as afterwards:
        assert [run.outcome for run in afterwards.runs("orders") if run.kind == "window"] == [outcome]


@pytest.mark.slow
def test_writers_come_back_at_once_after_a_window_fails(shop, project):
    repair = shop.damage_a_log_file("orders")

    with started("window", "nightly", "--project", shop.file) as window:
        output, errors = window.communicate(timeout=60)

    assert window.returncode == 1
    assert output.startswith("returns: compacted")
    assert errors.startswith("Error in orders: ")
    assert "Traceback" not in errors
    repair()
    assert seconds_until_an_ingest_commits(shop) == 0


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["csv", "parquet"])
def test_a_closed_pipe_is_quiet(tmp_path, monkeypatch, output_format):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    rows = pa.table({"id": range(50_000)})
    lw.Table.create(tmp_path / "ids", rows.schema, key="id").bulk_insert(rows)

    with started("read", tmp_path / "ids", "--format", output_format) as read:
        assert read.stdout.buffer.read(4)
        read.stdout.close()

        assert (read.stderr.read(), read.wait(60)) == ("", 141)


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_stays_out_of_the_output(shop, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    shown = b""

    with started("load", "orders", "--project", shop.file, stderr=terminal) as load:
        os.close(terminal)
        # Linux reports the end of a terminal's output as an error.
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
        os.close(screen)

        assert load.stdout.read().startswith("orders: 1 file in 1 commit")
    assert b"Loading orders" in shown


def imported_by(*arguments):
    with started(*arguments, python=["-X", "importtime"]) as process:
        lines = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 0
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_loads_no_heavy_library():
    assert imported_by("--help") & {"typer", "pyarrow", "sqlalchemy", "duckdb", "dagster"} == {"typer"}


@pytest.mark.slow
def test_commands_load_only_what_they_use(shop, project):
    heavy = {"sqlalchemy", "alembic", "dagster"}

    assert imported_by("window", "nightly", "--project", shop.file) & heavy == {"sqlalchemy"}
    assert imported_by("timeline", shop.folder / "lake/orders") & heavy == set()


@pytest.mark.slow
def test_engine_commands_never_import_dagster(shop):
    shop.drop("orders", "a,2,paid")
    on_a_table = ["load", "ingest", "status", "doctor", "read", "compact", "clean", "maintain"]
    commands = [["validate"], *([name, "orders"] for name in on_a_table), ["window", "nightly"]]
    code = f"""
import sys
from lakewright.cli.main import app
for command in {commands}:
    assert not app(command, standalone_mode=False), command
print(*sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=shop.folder, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    packages = {name.partition(".")[0] for name in done.stdout.splitlines()[-1].split()}
    assert packages & {"pyarrow", "dagster", "dagster_lakewright"} == {"pyarrow"}


@pytest.mark.slow
def test_a_thread_inside_a_native_library_cannot_abort_a_finished_command():
    script = """
import threading, time
import duckdb

def query():
    while True:
        duckdb.connect().execute("SELECT 1").fetchall()

for _ in range(4):
    threading.Thread(target=query, daemon=True).start()
time.sleep(0.2)
"""
    for _ in range(3):
        ended = subprocess.run([sys.executable, "-c", script + MAIN, "--version"], capture_output=True, text=True)
        assert (ended.returncode, ended.stderr, ended.stdout[:10]) == (0, "", "lakewright")


@pytest.mark.slow
def test_output_that_is_lost_as_the_process_ends_fails_the_command(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reading_end, writing_end = os.pipe()
    os.close(reading_end)

    with started("--version", stdout=writing_end) as command:
        os.close(writing_end)
        assert (command.wait(30), command.stderr.read()) == (1, "")


@pytest.mark.slow
def test_a_process_flushes_its_logs_and_removes_its_scratch_folders_as_it_ends(tmp_path):
    script = """
import logging, logging.handlers, sys, tempfile
from lakewright.cli.main import run_as_process

def command():
    global scratch
    scratch = tempfile.TemporaryDirectory(dir=sys.argv[1])
    logging.getLogger("hook").addHandler(logging.handlers.MemoryHandler(10, target=logging.StreamHandler()))
    logging.getLogger("hook").warning("buffered")

run_as_process(command)
"""
    ended = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)

    assert (ended.returncode, ended.stderr, list(tmp_path.iterdir())) == (0, "buffered\n", [])
