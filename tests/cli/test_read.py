import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw


@pytest.fixture
def numbers(tmp_path):
    rows = pa.table({"id": range(60), "group": ["a,b", "c", "d"] * 20})
    lw.Table.create(tmp_path / "numbers", rows.schema, key="id", partition_by="group").bulk_insert(rows)
    return "numbers"


def rows_of(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_views_and_time_travel(lakewright, project):
    loaded = project.table("orders").history()[0].requested

    def status_of_a(*options):
        rows = rows_of(lakewright("read", "orders", "--format", "jsonl", *options))
        return next(row["status"] for row in rows if row["id"] == "a")

    assert status_of_a() == "paid"
    assert status_of_a("--view", "read_optimized") == "created"
    assert status_of_a("--as-of", loaded) == "created"
    assert "not a time" in lakewright("read", "orders", "--as-of", "yesterday", status=1).stderr


def test_partitions_are_split_at_commas_but_not_within_a_value(lakewright, numbers):
    result = lakewright("read", numbers, "--format", "jsonl", "--columns", "group", "--partitions", "group=a,b,group=c")

    assert sorted(rows_of(result), key=str) == [{"group": "a,b"}] * 20 + [{"group": "c"}] * 20


def test_a_table_shows_the_first_rows_and_says_so_only_if_there_are_more(lakewright, numbers):
    some, every = lakewright("read", numbers), lakewright("read", numbers, "--limit", 60)

    assert (len(some.stdout.splitlines()), len(every.stdout.splitlines())) == (51, 61)
    assert "first 50 rows" in some.stderr
    assert every.stderr == ""


def test_an_output_file_gets_every_row_in_the_format_of_its_name(lakewright, numbers, tmp_path):
    lakewright("read", numbers, "--output", "all.PARQUET")

    assert sorted(pq.read_table(tmp_path / "all.PARQUET")["id"].to_pylist()) == list(range(60))
    assert "--format" in lakewright("read", numbers, "--output", "all.xlsx", status=1).stderr
    assert "no/all.csv was not written" in lakewright("read", numbers, "--output", "no/all.csv", status=1).stderr


def test_a_failed_export_leaves_the_old_file_and_a_good_one_keeps_its_permissions(lakewright, shop, project):
    export = shop.folder / "out" / "orders.csv"
    export.parent.mkdir()
    export.write_text("yesterday's")
    export.chmod(0o600)
    repair = shop.damage_a_log_file("orders")

    lakewright("read", "orders", "--output", export, status=1)
    assert {path.name: path.read_text() for path in export.parent.iterdir()} == {"orders.csv": "yesterday's"}

    repair()
    lakewright("read", "orders", "--output", export)
    assert len(export.read_text().splitlines()) == 3
    assert export.stat().st_mode & 0o777 == 0o600


def test_where_and_all_versions(lakewright, project):
    def statuses(*options):
        return [row["status"] for row in rows_of(lakewright("read", "orders", "--format", "jsonl", *options))]

    assert statuses("--where", "id = 'a'") == ["paid"]
    assert statuses("--where", "id = 'a'", "--view", "all_versions") == ["created", "paid"]
    assert "'single quotes'" in lakewright("read", "orders", "--where", "id = a", status=1).stderr


def test_changes_say_where_to_go_on_from(lakewright, project):
    loaded, ingested = project.table("orders").history()

    result = lakewright("changes", "orders", "--since", loaded.completed, "--format", "jsonl", "--columns", "id,status")
    assert rows_of(result) == [{"id": "a", "status": "paid"}]
    assert f"--since {ingested.completed}" in result.stderr

    result = lakewright("changes", "orders", "--since", loaded.completed, "--cdc", "--json", "--columns", "status")
    assert rows_of(result) == [
        {"op": "u", "instant": ingested.requested, "before": {"status": "created"}, "after": {"status": "paid"}}
    ]
    assert "--since" not in lakewright("changes", "orders", "--since", "earliest", "--limit", 1).stderr


def test_explain_names_each_version_and_its_file(lakewright, project):
    files = [file.path for each in project.table("orders").file_slices() if each.logs for file in each.files]

    text = lakewright("explain", "orders", "a").stdout
    assert all(path in text for path in files)
    report = json.loads(lakewright("explain", "orders", "a", "--json").stdout)
    assert [(version["file"], version["outcome"]) for version in report["versions"]] == [
        (files[0], "lost"),
        (files[1], "won"),
    ]
    assert report["winner"]["row"]["status"] == "paid"
