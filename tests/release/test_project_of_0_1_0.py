"""This build opens a project that release 0.1.0 wrote, and goes on from it. `write_project.py` shows what it holds."""

import base64
import gzip
import hashlib
import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import lakewright as lw
from lakewright.cli.main import app
from lakewright.project import Project
from tests.sources.conftest import registry, topic  # noqa: F401

WRITTEN_AT = Path("/tmp/shop")
ORDERS = [f"{type}_{version}" for type in ("cow", "mor") for version in (6, 8, 9)]
HEADER = "id,seq,region,amount,deleted\n"
RELEASED_ORDERS = [(1, 102), (3, 301), (5, 501)]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name("project_of_0_1_0.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def recorded(unpacked):
    return json.loads((unpacked / "recorded.json").read_text())


@pytest.fixture(autouse=True)
def shop(unpacked, recorded, tmp_path, monkeypatch):
    """A copy of the project, in the current folder."""
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("recorded.json"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCHEMA_REGISTRY", "http://127.0.0.1:1")
    with closing(sqlite3.connect(".lakewright/control.db")) as control, control:
        for place in ("lake", "lake#window=nightly", *(f"lake/{name}" for name in recorded["tables"])):
            relocate(control, WRITTEN_AT / place, tmp_path / place)


def relocate(control, old, new):
    """The control database knows a project, a window and a table by a hash of its location."""
    old_id, new_id = (hashlib.sha256(bytes(location)).hexdigest() for location in (old, new))
    columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE c.type LIKE 'VARCHAR%'"
    for table, column in control.execute(columns).fetchall():
        statement = f'UPDATE {table} SET "{column}" = replace("{column}", ?1, ?2) WHERE instr("{column}", ?1)'
        control.execute(statement, (old_id, new_id))


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def table(name):
    return lw.Table.open(f"lake/{name}")


def rows(name, *columns, **scan):
    found = table(name).scan(columns=columns, **scan).to_arrow().to_pylist()
    return sorted(tuple(row.values()) for row in found)


def takes_nothing(command, name):
    before = table(name).history()
    run(command, name)
    return table(name).history() == before


def quarantined(name):
    return [row["raw"] for row in json.loads(run("quarantine", name, "--json"))["rows"]]


def set_on_source(name, source, **settings):
    project = yaml.safe_load(Path("lakewright.yaml").read_text())
    project["tables"][name]["sources"][source] |= settings
    Path("lakewright.yaml").write_text(yaml.safe_dump(project))


def send(topic, partitions, start=None):  # noqa: F811
    """Send recorded messages; with `start`, only those that come after the ones it holds."""
    for partition, messages in enumerate(partitions):
        for message in messages[len(start[partition]) if start else 0 :]:
            value, key = (message[part] and base64.b64decode(message[part]) for part in ("value", "key"))
            topic.send(value, partition, key)


def test_every_table_has_the_rows_and_the_history_that_the_release_read(recorded):
    for name, released in recorded["tables"].items():
        assert table(name).scan().to_arrow().sort_by("id").to_pylist() == released["rows"], name
        assert [[each.requested, each.action] for each in table(name).history(archived=True)] == released["instants"]


def test_a_file_that_the_release_took_can_be_compressed_or_mended():
    first = Path("orders/0.csv")
    Path("orders/0.csv.gz").write_bytes(gzip.compress(first.read_bytes()))
    first.unlink()
    assert takes_nothing("ingest", "mor_9")
    Path("orders/2.csv").write_text(Path("orders/2.csv").read_text().replace("unknown", "600"))
    run("ingest", "mor_9")
    assert (rows("mor_9", "id", "amount"), quarantined("mor_9")) == ([*RELEASED_ORDERS, (6, 600)], [])


@pytest.mark.parametrize("name", ORDERS)
def test_files_go_on_where_they_stood_and_tombstones_hold_through_the_services(name):
    assert takes_nothing("load", name)
    assert takes_nothing("ingest", name)

    # Key 2 was deleted at 20, before a compaction, and key 4 at 30.
    Path("orders/5.csv").write_text(HEADER + "2,15,eu,0,false\n4,25,eu,0,false\n1,40,us,103,false\n7,40,us,700,false\n")
    run("ingest", name)
    expected = [(1, 103), (3, 301), (5, 501), (7, 700)]
    assert rows(name, "id", "amount") == expected

    files_before = set(Path("lake", name).glob("region=*/*"))
    run("savepoint", name, "--release", table(name).maintenance.savepoints()[0].commit)
    run("compact", name)
    assert rows(name, "id", "amount", view="read_optimized") == expected
    Path("orders/6.csv").write_text(HEADER + "2,16,eu,0,false\n4,26,us,0,false\n7,41,us,700,false\n")
    run("ingest", name)
    run("clean", name, "--retain-commits", "1")
    run("archive", name, "--keep-commits", "2")

    assert files_before - set(Path("lake", name).glob("region=*/*"))
    assert rows(name, "id", "amount") == expected
    assert takes_nothing("ingest", name)
    assert quarantined(name) == ["6,20,us,unknown,false"]
    assert Path("lake", name, ".hoodie/metadata").exists() == (not name.endswith("8"))
    run("doctor", name)


@pytest.mark.parametrize("name", ORDERS)
def test_a_restore_takes_the_source_back_and_the_quarantine_replays(name):
    run("restore", name, "--yes")
    assert rows(name, "id", "amount") == [(1, 102), (3, 301), (4, 400), (5, 500)]

    run("ingest", name)
    assert rows(name, "id", "amount") == RELEASED_ORDERS

    set_on_source(name, "drops", null_values=["", "unknown"])
    run("quarantine", name, "--replay")
    assert rows(name, "id", "amount") == [*RELEASED_ORDERS, (6, None)]
    assert quarantined(name) == []


def test_an_unfinished_load_of_files_ends_and_no_file_counts_twice():
    Path("sums/1.csv").touch()
    Path("sums/2.csv").write_text("id,n\n2,100\n")
    run("load", "sums")
    run("ingest", "sums")

    assert rows("sums", "id", "n") == [(1, 13), (2, 110)]


def test_an_unfinished_load_of_a_database_keeps_its_chunks():
    with closing(sqlite3.connect("shop.db")) as database, database:
        database.execute("INSERT INTO customers VALUES (1, 1)")
    run("load", "customers")

    assert rows("customers", "id", "n") == [(id, 1) for id in (1, 10, 20, 30, 40, 50, 60)]
    assert takes_nothing("load", "customers")


def test_a_write_makes_the_releases_key_file_again():
    def key_files():
        return {path: path.read_bytes() for path in Path("lake/long_keys/.hoodie/lakewright/keys").iterdir()}

    before, prefix = key_files(), "k" * 15_000
    Path("long_keys/2.csv").write_text(f"id,seq\n{prefix}7,20\n{prefix}8,5\n")
    run("ingest", "long_keys")

    assert rows("long_keys", "seq") == [(10,)] * 299 + [(20,)]
    assert (len(before), len(key_files())) == (1, 2)
    run("clean", "long_keys")
    assert len(key_files()) == 1
    assert key_files().keys().isdisjoint(before)


def test_a_late_file_of_dms_loses_to_the_changes_that_the_release_took():
    assert takes_nothing("ingest", "dms")
    Path("dms/20260301-090001000.csv").write_text("Op,id,name\nU,1,late\nU,2,late\nU,3,late\n")
    Path("dms/20260301-090009000.csv").write_text("Op,id,name\nI,4,new\n")
    run("ingest", "dms")

    assert rows("dms", "id", "name") == [(1, "changed"), (3, "late"), (4, "new")]


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("json", ["id", "n"], [(1, 1), (2, 11)]),
        ("avro", ["id", "name"], [(1, "second"), (2, "first")]),
        (
            "debezium",  # One later change is from before the truncate, and one from before its key's delete.
            ["id", "title", "body", "region"],
            [(3, "moved", "long", "us"), (5, "completed", "sent at last", "eu")],
        ),
    ],
)
def test_a_topic_goes_on_from_its_offsets(recorded, topic, registry, monkeypatch, name, columns, expected):  # noqa: F811
    monkeypatch.setenv("SCHEMA_REGISTRY", registry.url)
    for schema in recorded["schemas"]:
        registry.register(schema)
    ingested, later = (recorded["topics"][part][name] for part in ("ingested", "later"))
    del topic.logs[len(ingested) :]
    send(topic, ingested)
    assert takes_nothing("ingest", name)

    send(topic, later, start=ingested)
    run("ingest", name)

    assert rows(name, *columns) == expected
    assert takes_nothing("ingest", name)


def test_a_quarantined_message_replays(topic):  # noqa: F811
    assert quarantined("json") == ['{"id": 1, "n": "unknown"}']
    set_on_source("json", "cdc", transform="SELECT id, coalesce(try_cast(n AS BIGINT), 5) AS n FROM source")
    run("quarantine", "json", "--replay")

    assert rows("json", "id", "n") == [(1, 6), (2, 1)]
    assert quarantined("json") == []


def test_the_control_database_keeps_its_ledger_and_its_alerts(recorded):
    with Project.open("lakewright.yaml") as project:
        for name, released in recorded["tables"].items():
            assert [[each.kind, each.outcome, each.instant] for each in project.runs(name)] == released["runs"]
        assert {alert.table for alert in project.monitor.alerts()} == {*ORDERS, "json"}
        assert len(project.window_runs("nightly")) == 1

        Path("sums/2.csv").write_text("id,n\n2,100\n")
        run("ingest", "sums")
        assert project.run_window("nightly").failures == {}

        assert [each.kind for each in project.runs("sums")][-3:] == ["ingest", "window", "compaction"]
        assert project.runs("sums")[-3].instant not in [instant for *_, instant in recorded["tables"]["sums"]["runs"]]


def fields_of(document, path=""):
    if isinstance(document, list):
        return {field for each in document for field in fields_of(each, f"{path}[]")}
    if isinstance(document, dict):
        return {path} | {field for name, each in document.items() for field in fields_of(each, f"{path}.{name}")}
    return {path}


def test_json_output_has_every_field_that_the_release_printed(recorded):
    lost = {
        command: fields_of(printed) - fields_of(json.loads(run(*command.split(), "--json")))
        for command, printed in recorded["json"].items()
    }

    assert {command: fields for command, fields in lost.items() if fields} == {}
