"""The script that had release 0.1.0 write `project_of_0_1_0.tar.xz`. It ran once, and is kept as the record.

It runs only under that release, whose test helpers it uses. From a checkout of it:

    PYTHONPATH=. uv run python PATH/TO/write_project.py PATH/TO/project_of_0_1_0.tar.xz

The archive holds the project, and in `recorded.json` what the release read and printed, and the topics with
their schemas.
"""

import base64
import json
import os
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import yaml
from lakewright.ingest.kafka.cluster import Cluster
from tests.streams.events import TOAST, Connector
from tests.streams.registry import running_registry
from tests.streams.topics import MemoryTopic
from typer.testing import CliRunner

import lakewright as lw
from lakewright.cli.main import app
from lakewright.project import Project

# Hudi's cleaning plans name files by their whole path, so the project lies where that says nothing of the machine.
FOLDER = Path("/tmp/shop")
ORDERS = {
    f"{name}_{version}": {"type": type, "version": version, "metadata_table": version != 8}
    for name, type in [("cow", "copy_on_write"), ("mor", "merge_on_read")]
    for version in (6, 8, 9)
}
ORDER_SETTINGS = {
    "ordering": "seq",
    "partition_by": "region",
    "delete_marker": "deleted",
    "columns": {"amount": "int64"},
    "initial_load": {"files": "export/*.csv"},
    "sources": {"drops": {"files": "orders/*.csv"}},
}
HEADER = "id,seq,region,amount,deleted\n"


def topic_source(name, format, **settings):
    return {"cdc": {"kafka": {"bootstrap_servers": "127.0.0.1:1", "topic": name, **settings}, "format": format}}


# Under `increment`, a row that is taken twice shows in its sum.
SUMS = {"merge": "partial", "strategies": {"n": "increment"}}
TABLES = {
    **{name: settings | ORDER_SETTINGS for name, settings in ORDERS.items()},
    "sums": {**SUMS, "initial_load": {"files": "first_sums/*.csv"}, "sources": {"drops": {"files": "sums/*.csv"}}},
    "long_keys": {"ordering": "seq", "sources": {"drops": {"files": "long_keys/*.csv"}}},
    "dms": {"sources": {"dms": {"files": "dms", "format": "dms"}}},
    "customers": {
        **SUMS,
        "initial_load": {"database": {"url": "sqlite:///shop.db", "table": "customers", "chunk_rows": 2}},
    },
    "json": {**SUMS, "columns": {"n": "int64"}, "sources": topic_source("json", "json")},
    "avro": {"sources": topic_source("avro", "avro", schema_registry="${SCHEMA_REGISTRY}")},
    "debezium": {"partition_by": "region", "sources": topic_source("debezium", "debezium")},
}
PROJECT = {
    "defaults": {"key": "id", "type": "merge_on_read"},
    "tables": TABLES,
    "windows": {"nightly": {"cron": "0 0 * * *", "duration": "4h", "tables": ["sums"], "services": ["compact"]}},
}

# None of these changes a table.
JSON_COMMANDS = [
    *(f"{command} mor_9" for command in ("status", "doctor", "checkpoint", "quarantine", "timeline", "files")),
    *(f"{command} mor_9 --dry-run" for command in ("compact", "compact-logs", "archive", "rollback", "restore")),
    "cluster mor_9 --sort-by seq --dry-run",
    "clean mor_9 --retain-commits 1 --dry-run",
    "expire mor_9 --ttl 90d --dry-run",
    "savepoint mor_9 --list",
    "explain mor_9 5",
    "checkpoint mor_9 --source drops --to earliest --dry-run",
    "window nightly --dry-run",
    "alerts",
]


def run(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def put(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (1_772_323_200, 1_772_323_200))  # An archive keeps whole seconds exactly.


def write_orders():
    """Each table ends with an archive, a savepoint, a tombstone and a quarantine; merge-on-read also with logs."""
    put("export/1.csv", HEADER + "1,10,eu,100,false\n2,10,eu,200,false\n3,10,us,300,false\n4,10,us,400,false\n")
    run("load", *ORDERS)
    changes = [
        "1,20,eu,101,false\n2,20,eu,,true\n",
        "3,20,eu,301,false\n",
        "5,20,us,500,false\n6,20,us,unknown,false\n",
        "1,30,eu,102,false\n",
    ]
    for number, rows in enumerate(changes):
        put(f"orders/{number}.csv", HEADER + rows)
        run("ingest", *ORDERS)
    for name in ORDERS:
        run("compact", name)
        run("clean", name, "--retain-commits", "1")
        run("archive", name, "--keep-commits", "2")
        run("savepoint", name, "--comment", "before the last file")
    put("orders/4.csv", HEADER + "4,30,us,,true\n5,30,us,501,false\n")
    run("ingest", *ORDERS)
    run("compact", "mor_8", "--step", "schedule")


def write_other_files(project):
    """The two initial loads are left unfinished."""
    put("first_sums/1.csv", "id,n\n1,1\n")
    put("first_sums/2.csv", "id,n\n1,2\n")
    put("sums/1.csv", "id,n\n1,10\n2,10\n")
    list(project.load("sums", project.load_chunks("sums")[:1]))

    # A base file with 4 MiB of keys has a key file.
    put("long_keys/1.csv", "id,seq\n" + "".join(f"{'k' * 15_000}{number},10\n" for number in range(300)))

    put("dms/LOAD00000001.csv", "id,name\n1,loaded\n2,loaded\n3,loaded\n")
    put("dms/20260301-090005000.csv", "Op,id,name\nU,1,changed\nD,2,\n")
    run("ingest", "sums", "long_keys", "dms")

    with closing(sqlite3.connect("shop.db")) as database, database:
        database.execute("CREATE TABLE customers (id bigint PRIMARY KEY, n bigint)")
        database.executemany("INSERT INTO customers VALUES (?, 1)", [(10 * number,) for number in range(1, 7)])
    list(project.load("customers", ["chunk-00002"]))


def messages_of(topic):
    def spelt(content):
        return content and base64.b64encode(content).decode()

    return [[{"key": spelt(each.key()), "value": spelt(each.value())} for each in log] for log in topic.logs]


def write_topics(topics, registry):
    """Return each topic's partitions: as they were ingested, and after later messages that were not."""
    record = {"type": "record", "name": "Row", "fields": [{"name": "id", "type": "long"}]}
    record["fields"].append({"name": "name", "type": "string"})
    framed, database = registry.register(record), Connector(topics["debezium"], "schema")

    def row(id, title, body="long", region="eu"):
        return {"id": id, "title": title, "body": body, "region": region}

    for id in (1, 2):
        topics["json"].send({"id": id, "n": 1}, id % 2)
        topics["avro"].send(framed({"id": id, "name": "first"}), id % 2)
        database.send("r", 50, row(id, "before the truncate"))
    topics["json"].send({"id": 1, "n": "unknown"}, 1)
    run("ingest", *topics)
    database.send("t", 100, partition=0)
    database.send("c", 110, row(3, "created"))
    database.send("c", 120, row(4, "created"))
    database.send("d", 130, {"id": 4})
    database.send("u", 140, row(5, "has no earlier row", TOAST))
    run("ingest", "debezium")
    ingested = {name: messages_of(topic) for name, topic in topics.items()}

    topics["json"].send({"id": 2, "n": 10}, 0)
    topics["avro"].send(framed({"id": 1, "name": "second"}), 1)
    database.send("c", 90, row(7, "late, from before the truncate"))
    database.send("c", 120, row(4, "sent again"))
    database.send("u", 150, row(3, "moved", TOAST, "us"))
    database.send("u", 160, row(5, "completed", "sent at last"))
    return {"ingested": ingested, "later": {name: messages_of(topic) for name, topic in topics.items()}}


def read_back(project, name):
    table = lw.Table.open(f"lake/{name}")
    rows = table.scan().to_arrow().sort_by("id").to_pylist()
    return {
        "rows": rows,
        "instants": [[each.requested, each.action] for each in table.history(archived=True)],
        "runs": [[each.kind, each.outcome, each.instant] for each in project.runs(name)],
    }


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(archive):
    FOLDER.mkdir()
    os.chdir(FOLDER)
    topics = {name: MemoryTopic(2) for name in ("json", "avro", "debezium")}
    with (
        running_registry() as registry,
        patch.object(Cluster, "join", lambda settings: topics[settings.topic]),
        patch("socket.gethostname", lambda: "host"),
    ):
        os.environ["SCHEMA_REGISTRY"] = registry.url
        put("lakewright.yaml", yaml.safe_dump(json.loads(json.dumps(PROJECT)), sort_keys=False))
        with Project.open("lakewright.yaml") as project:
            write_orders()
            write_other_files(project)
            recorded = {"topics": write_topics(topics, registry)}
            run("window", "nightly")
            run("check", status=1)  # The quarantines fail it, and so open alerts.
            recorded["json"] = {command: json.loads(run(*command.split(), "--json")) for command in JSON_COMMANDS}
            recorded["schemas"] = [json.loads(entry["schema"]) for entry in registry.entries]
            recorded["tables"] = {name: read_back(project, name) for name in TABLES}
        put("recorded.json", json.dumps(recorded))
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".", filter=without_owner)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
