import json
import os
import sys

import pytest


def test_the_starter_project_works_from_init_to_clean(lakewright, tmp_path):
    lakewright("init")
    lakewright("validate")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["example", "lakewright.schema.json", "lakewright.yaml"]

    assert "3 inserted" in lakewright("load").stdout
    assert "1 inserted, 1 updated, 1 deleted" in lakewright("ingest").stdout
    assert lakewright("ingest").stdout == "example: nothing new\n"
    assert "example: compacted 2 file slices" in lakewright("window", "nightly").stdout
    assert lakewright("clean", "example").stdout == "example: nothing to clean\n"

    rows = lakewright("read", "example", "--columns", "order_id,status,amount").stdout.splitlines()
    assert sorted(row.split() for row in rows[1:]) == [
        ["ord-1", "shipped", "19.90"],
        ["ord-3", "created", "120.50"],
        ["ord-4", "created", "42.00"],
    ]


@pytest.mark.parametrize("theirs", ["lakewright.yaml", "example/export.csv"])
def test_init_never_overwrites(lakewright, tmp_path, theirs):
    (tmp_path / "example").mkdir()
    (tmp_path / theirs).write_text("mine")

    assert "exists already" in lakewright("init", status=1).stderr

    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_validate_reports_each_table_and_fails_for_one(lakewright, shop):
    (shop.folder / "exports/orders.csv").write_text("number,seq,status\n1,1,created\n")

    report = json.loads(lakewright("validate", "--json", status=1).stdout)

    assert [(table["table"], bool(table["problems"])) for table in report["tables"]] == [
        ("orders", True),
        ("returns", False),
    ]
    assert "'id'" in lakewright("validate", status=1).stderr
    assert not (shop.folder / "lake").exists()


def test_validate_finds_a_control_database_that_cannot_be_used(lakewright, shop):
    shop.configure(control="sqlite:///exports/orders.csv")

    assert "Control database" in lakewright("validate", status=1).stderr


def test_the_project_may_be_named_before_or_after_the_command(lakewright, shop, monkeypatch):
    monkeypatch.chdir(shop.folder / "exports")

    assert "lakewright init" in lakewright("load", status=1).stderr
    assert "orders: 1 file" in lakewright("--project", shop.file, "load", "orders").stdout
    assert "returns: 1 file" in lakewright("load", "returns", "--project", shop.file).stdout


def test_one_tables_bad_file_spares_the_others_and_fails_the_command(lakewright, shop, project):
    shop.drop("orders", "b,2,paid")
    bad = shop.drop("orders", ",3,no key")
    shop.drop("returns", "b,2,paid")

    result = lakewright("ingest", "--json", status=1)

    orders, returns = json.loads(result.stdout)["tables"]
    assert [commit["rows_updated"] for commit in orders["commits"] + returns["commits"]] == [1, 1]
    assert bad.name in orders["error"]
    assert returns["error"] is None
    assert result.stderr == f"Error in orders: {orders['error']}\n"


def test_a_misspelt_table_is_refused_before_any_is_written(lakewright, shop):
    assert "no table 'retruns'" in lakewright("load", "orders", "retruns", status=1).stderr
    assert not (shop.folder / "lake").exists()


def test_a_table_is_found_by_name_path_or_url(lakewright, shop, project, monkeypatch):
    by_name = lakewright("timeline", "orders").stdout
    shop.file.unlink()

    assert lakewright("timeline", "lake/orders").stdout == by_name
    assert lakewright("timeline", (shop.folder / "lake/orders").as_uri()).stdout == by_name
    assert "--project" in lakewright("timeline", "orders", status=1).stderr
    monkeypatch.chdir("lake")
    assert lakewright("timeline", "orders").stdout == by_name


@pytest.mark.parametrize("command", ["compact", "clean", "read", "timeline", "files"])
def test_a_folder_that_is_no_table_is_an_error_and_is_left_alone(lakewright, shop, command):
    before = sorted(shop.folder.rglob("*"))

    for table in ("./exports", "orders"):
        result = lakewright(command, table, status=1)
        assert result.stderr.startswith("Error: ")
        assert "Unexpected" not in result.stderr

    assert sorted(shop.folder.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("table", ["orders", "lake/orders"])
def test_services_change_nothing_in_a_dry_run_and_then_do_what_it_said(lakewright, shop, project, table):
    def files():
        slices = json.loads(lakewright("files", table, "--all-versions", "--json").stdout)
        return sorted(len(file_slice["logs"]) for file_slice in slices)

    assert "would compact 1 file slice with 1 log file" in lakewright("compact", table, "--dry-run").stdout
    assert files() == [1]
    compaction = json.loads(lakewright("compact", table, "--json").stdout)
    assert files() == [0, 1]
    assert json.loads(lakewright("timeline", table, "--json").stdout)[-1]["requested"] == compaction["instant"]

    shop.drop("orders", "a,3,shipped")
    lakewright("ingest")
    assert "nothing to clean" in lakewright("clean", table, "--retain", "1h").stdout
    assert "would delete 2 files" in lakewright("clean", table, "--retain-commits", 1, "--dry-run").stdout
    assert files() == [1, 1]
    assert json.loads(lakewright("clean", table, "--retain-commits", 1, "--json").stdout)["files"] == 2
    assert "1 file slice: 1 base file, 1 log file" in lakewright("files", table, "--all-versions").stdout


def test_cleaning_by_path_keeps_what_the_tables_project_says(lakewright, shop, project):
    lakewright("compact", "orders")
    shop.configure(cleaning={"retain_commits": 1})

    assert "would delete 2 files" in lakewright("clean", "lake/orders", "--dry-run").stdout
    shop.file.unlink()
    assert "nothing to clean" in lakewright("clean", "lake/orders").stdout


def test_a_retention_that_makes_no_sense_is_refused(lakewright, project):
    assert "with a unit" in lakewright("clean", "orders", "--retain", "24", status=1).stderr
    assert "only one" in lakewright("clean", "orders", "--retain", "1h", "--retain-commits", 1, status=1).stderr
    assert "--retain-commits" in lakewright("clean", "orders", "--retain-commits", 0, status=2).stderr


def test_a_traceback_comes_only_with_debug(lakewright):
    assert "Traceback" not in lakewright("load", status=1).stderr
    assert "Traceback" in lakewright("--debug", "load", status=1).stderr


def test_users_text_in_an_error_is_neither_markup_nor_an_escape(lakewright):
    message = lakewright("load", "--project", "[red]x[/red]\x1b[2J.yaml", status=1).stderr

    assert r"[red]x[/red]\x1b[2J.yaml" in message


def test_demo_and_ui_hand_over_to_dagster_with_the_project_file(lakewright, tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(os, "execv", lambda program, arguments: commands.append(arguments))
    sample = str(tmp_path / "lakewright-demo/lakewright.yaml")

    lakewright("demo", "--no-ui")
    lakewright("ui", "--port", 3210, "--project", "lakewright-demo")

    python = [sys.executable, "-P", "-m", "dagster_lakewright"]
    assert commands == [
        [*python, "demo", "--project", sample, "--port", "3000", "--no-ui"],
        [*python, "ui", "--project", sample, "--port", "3210"],
    ]
