import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from lakewright.project import Project
from tests.project.shop import statuses


def as_json(result):
    return json.loads(result.stdout)


@pytest.mark.slow
def test_a_checkpoint_is_seen_moved_and_found_on_the_timeline(lakewright, shop, project):
    skipped = shop.drop("orders", "b,2,lost").name
    shop.drop("orders", "c,1,new")
    drops = as_json(lakewright("checkpoint", "orders", "--json"))["sources"][1]
    assert (drops["source"], drops["lag"], drops["position"]["files_taken"]) == ("drops", 2, 1)

    place = f"after:changes/orders/{skipped}"
    assert "Would move" in lakewright("checkpoint", "orders", "--to", place, "--dry-run").stdout
    assert "moved" not in lakewright("timeline", "orders").stdout
    instant = as_json(lakewright("checkpoint", "orders", "--to", place, "--json"))["instant"]
    lakewright("ingest", "orders")
    assert statuses(project.table("orders")) == {"a": "paid", "b": "created", "c": "new"}
    moves = {
        each["requested"]: each["checkpoint_moved"] for each in as_json(lakewright("timeline", "orders", "--json"))
    }
    assert {time: move for time, move in moves.items() if move} == {instant: {"source": "drops", "to": place}}
    assert f"checkpoint of drops moved to {place}" in lakewright("timeline", "orders").stdout

    lakewright("checkpoint", "orders", "--source", "drops", "--to", "earliest")
    lakewright("ingest", "orders")
    assert statuses(project.table("orders"))["b"] == "lost"
    assert "earliest, latest" in lakewright("checkpoint", "orders", "--to", "nowhere", status=1).stderr
    assert "initial_load, drops" in lakewright("checkpoint", "orders", "--source", "x", status=1).stderr


def test_quarantined_rows_are_counted_listed_replayed_and_dropped(lakewright, shop, project):
    shop.drop("orders", "c,,\x1b[31m", "d,1,new")
    assert "1 row would be quarantined" in lakewright("validate").stdout
    assert "1 inserted, 0 updated, 0 deleted, 0 ignored, 1 quarantined" in lakewright("ingest").stdout
    assert project.runs("orders")[-1].counts["rows_quarantined"] == 1
    listing = lakewright("quarantine", "orders").stdout
    assert "reason: the ordering column 'seq' is null" in listing
    assert "raw: c,,\\x1b[31m" in listing
    assert "0 rows replayed" in lakewright("quarantine", "orders", "--replay").stdout
    assert as_json(lakewright("quarantine", "orders", "--json"))["count"] == 1
    assert "1 row dropped" in lakewright("quarantine", "orders", "--drop").stdout
    assert "0 rows in quarantine" in lakewright("quarantine", "orders").stdout


@pytest.mark.slow
def test_verify_fails_on_a_difference_and_names_the_key(lakewright, shop, project):
    assert "names no database" in lakewright("verify", "orders", status=1).stderr
    settings = yaml.safe_load(shop.file.read_text())
    settings["tables"]["orders"]["verify"] = {"database": {"url": "sqlite:///shop.db", "table": "orders"}}
    shop.configure(**settings)
    with closing(sqlite3.connect(shop.folder / "shop.db", isolation_level=None)) as database:
        database.execute("CREATE TABLE orders (id text, seq int, status text)")
        database.execute("INSERT INTO orders VALUES ('a', 2, 'paid'), ('b', 1, 'created')")
        assert "no difference in 2 rows" in lakewright("verify", "orders").stdout
        database.execute("UPDATE orders SET status = 'sent' WHERE id = 'b'")
    assert as_json(lakewright("verify", "orders", "--json", status=1))["differences"] == [
        {"key": "b", "kind": "changed", "columns": ["status"]}
    ]


def test_a_continuous_run_prints_a_line_for_each_commit(shop, project):
    shop.drop("orders", "c,1,new")
    command = [Path(sys.executable).with_name("lakewright"), "ingest", "orders", "--continuous"]
    with subprocess.Popen(command, cwd=shop.folder, stdout=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        process.terminate()
    assert first.startswith("orders, drops: 1 file in 1 commit; rows: 1 inserted")


@pytest.mark.slow
def test_a_continuous_run_stops_cleanly_on_sigterm(shop, project):
    for number in range(30):
        shop.drop("orders", f"k{number},1,new")
    command = [Path(sys.executable).with_name("lakewright"), "ingest", "--continuous", "--json"]
    with subprocess.Popen(command, cwd=shop.folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            first = process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            commits = list(map(json.loads, [first, *process.stdout]))
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert len(statuses(project.table("orders"))) == 2 + len(commits) < 32
    assert {instant.state for instant in project.table("orders").history()} == {"completed"}
    assert {run.outcome for run in project.runs("orders")} == {"succeeded"}


@pytest.mark.slow
def test_ingest_says_so_until_the_initial_load_has_finished(lakewright, shop):
    settings = yaml.safe_load(shop.file.read_text())
    settings["tables"]["orders"]["initial_load"] = {"files": "exports/*.csv"}
    shop.configure(**settings)
    remedy = "Run `lakewright load orders`"
    assert remedy in lakewright("ingest", "orders").stderr
    shop.drop("orders", "a,2,paid")
    assert remedy in lakewright("ingest", "--json").stderr
    with Project.open(shop.file) as project:
        list(project.load("orders", ["exports/orders.csv"]))
    assert remedy in lakewright("ingest", "orders").stderr
    lakewright("load", "orders")
    assert lakewright("ingest", "orders").stderr == ""


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_bad_value_is_shown_only_on_a_terminal(lakewright, shop, project, monkeypatch, is_terminal):
    stderr = SimpleNamespace(isatty=lambda: is_terminal)
    monkeypatch.setattr("lakewright.cli.failures.sys", SimpleNamespace(stdout=sys.stdout, stderr=stderr))
    shop.drop("orders", "c,4111-1111,new")
    error = lakewright("ingest", "orders", status=1).stderr
    assert "row 1, column 'seq'" in error
    assert ("4111-1111" in error) == is_terminal
