"""Times each feature through Python, the command line and Dagster, on a table that no other benchmark uses.

    uv run python -m benchmarks.features [--rows 1000 1000000]

Each of the three takes a project of its own through the same steps, in one process that is already started. Only a
command pays for starting Python. The bare time is pyarrow reading the same input and writing it as Parquet.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import duckdb
import polars as pl
import polars_avro
import pyarrow.parquet as pq
import yaml
from pyarrow import csv, json, orc

from benchmarks.measuring import figure, print_header, print_row, timed
from dagster_lakewright.local.runs import LocalRuns
from lakewright.project import Project

CHANGE_FILES = 5
TICKETS = """
    SELECT n % 97 AS tenant, n AS ticket, {version} AS version, DATE '2026-01-01' + (n % 30)::INT AS opened,
        TIMESTAMP '2026-01-01' + to_seconds(hash(n) % 2500000) AS touched, hash(n, 1) % 9000 / 8 AS hours,
        ['low', 'normal', 'urgent'][1 + (hash(n, {version}) % 3)::INT] AS priority, n % 3 = 0 AS is_open,
        'It says "' || md5(n::TEXT) || '", ' || repeat('again ', (n % 20)::INT) AS subject
    FROM range(0, {rows}, {step}) numbers(n)
"""
EVENTS = "SELECT NULL AS before, t AS after, {'connector': 'postgresql', 'lsn': ticket + 1} AS source, 'c' AS op FROM t"
# Each has a file, more settings of its source, and the bare reader.
INPUTS = {
    "csv": ("tickets.csv", {}, csv.read_csv),
    "gzip": ("tickets.csv.gz", {}, csv.read_csv),
    "json": ("tickets.jsonl", {}, json.read_json),
    "parquet": ("tickets.parquet", {}, pq.read_table),
    "orc": ("tickets.orc", {}, orc.read_table),
    "avro": ("tickets.avro", {}, lambda file: polars_avro.read_avro(file).to_arrow()),
    "dms": ("dms/20260301-090005123.csv", {"format": "dms"}, csv.read_csv),
    "debezium": ("events.jsonl", {"format": "debezium"}, json.read_json),
    "transform": ("tickets.parquet", {"transform": "SELECT *, upper(priority) AS level FROM source"}, pq.read_table),
}


@dataclass(frozen=True)
class Feature:
    command: str
    python: Callable[[Project], object] | None = None
    dagster: Callable[[LocalRuns], object] | None = None
    bare: Callable[[Path], object] | None = None


def _write_inputs(folder: Path, rows: int) -> None:
    (folder / "dms").mkdir(parents=True)
    tickets = duckdb.sql(TICKETS.format(rows=rows, version=0, step=1)).to_arrow_table()
    queries = dict.fromkeys(("tickets.csv", "tickets.csv.gz", "tickets.jsonl", "tickets.parquet"), "FROM t")
    queries |= {"events.jsonl": EVENTS, INPUTS["dms"][0]: "SELECT 'I' AS Op, * FROM t"}
    for number in range(1, CHANGE_FILES + 1):
        queries[f"change-{number}.parquet"] = TICKETS.format(rows=rows, version=number, step=96 + number)
    with duckdb.connect() as connection:
        connection.register("t", tickets)
        for name, query in queries.items():
            connection.execute(f"COPY ({query}) TO ?", [str(folder / name)])
    orc.write_table(tickets, folder / "tickets.orc")
    polars_avro.write_avro(pl.DataFrame(tickets), folder / "tickets.avro")


def _write_project(folder: Path, inputs: Path) -> Path:
    contract = {"type": "merge_on_read", "key": ["tenant", "ticket"], "partition_by": "opened"}
    tables = {
        name: contract | {"sources": {"drops": {"files": str(inputs / file), **more}}}
        for name, (file, more, _) in INPUTS.items()
    }
    changes = {"drops": {"files": str(inputs / "change-*.parquet"), "max_batch_files": 1}}
    load = {"files": str(inputs / "tickets.parquet")}
    tables["tickets"] = contract | {"ordering": "version", "initial_load": load, "sources": changes}
    folder.mkdir()
    (file := folder / "lakewright.yaml").write_text(yaml.safe_dump({"root": "lake", "tables": tables}))
    return file


def _copy(read: Callable[[Path], object], name: str, inputs: Path) -> None:
    pq.write_table(read(inputs / name), inputs / "copy.out")


def _ingest(table: str, bare: Callable[[Path], object] | None = None) -> Feature:
    python, dagster = (lambda it: list(it.ingest(table))), (lambda runs: runs.job("ingest", tables=[table]))
    return Feature(f"ingest {table}", python, dagster, bare)


def _service(name: str, arguments: str = "", **options: object) -> Feature:
    return Feature(
        f"{name.replace('_', '-')} tickets {arguments}".strip(),
        lambda it: it.upkeep("tickets").run(name, **options),
        lambda runs: runs.job(name, tables=["tickets"], **options),
    )


def _read(command: str, rows: Callable[..., object], bare: Callable[[Path], object] | None = None) -> Feature:
    return Feature(command, lambda it: deque(rows(it.table("tickets")).to_reader(), maxlen=0), bare=bare)


def _features() -> list[Feature]:
    copy, since = partial(_copy, pq.read_table, "tickets.parquet"), "tickets --since earliest --output out.parquet"
    return [
        Feature("validate"),
        *(_ingest(name, partial(_copy, read, file)) for name, (file, _, read) in INPUTS.items()),
        Feature("load tickets", lambda it: list(it.load("tickets")), lambda runs: runs.load("tickets"), copy),
        _ingest("tickets"),
        _read("read tickets --output out.parquet", lambda table: table.scan(), copy),
        Feature("read tickets --output out.csv"),
        Feature("read tickets --output out.jsonl"),
        _read("read tickets --where ticket=7", lambda table: table.scan(where="ticket=7")),
        _read(f"changes {since}", lambda table: table.changes("earliest"), copy),
        _read(f"changes {since} --cdc", lambda table: table.changes("earliest", cdc=True), copy),
        Feature("explain tickets tenant:7,ticket:7", lambda it: it.table("tickets").explain("tenant:7,ticket:7")),
        Feature("timeline tickets", lambda it: it.table("tickets").history(summaries=True)),
        Feature("status tickets", lambda it: it.health("tickets")),
        Feature("check tickets", lambda it: it.monitor.check("tickets")),
        Feature("report --output out.html"),
        Feature("doctor tickets", lambda it: it.table("tickets").maintenance.doctor(), bare=copy),
        _service("compact_logs"),
        _service("savepoint"),
        _service("compact"),
        _service("cluster", "--sort-by touched", sort_by=["touched"]),
        Feature(
            "restore tickets --yes",
            lambda it: it.upkeep("tickets").restore(None, lambda plan: True),
            lambda runs: runs.job("restore", table="tickets", confirm="tickets"),
        ),
        _service("clean", "--retain-commits 1", retain_commits=1),
        _service("archive"),
        Feature("migrate tickets", lambda it: it.migrate("tickets"), bare=copy),
    ]


def _command(project: Path, command: str) -> None:
    program = Path(sys.executable).with_name("lakewright")
    done = subprocess.run([program, *command.split()], cwd=project.parent, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"`lakewright {command}` failed: {done.stdout} {done.stderr}")


def run(folder: Path, rows: int) -> None:
    _write_inputs(inputs := folder / "inputs", rows)
    files = [_write_project(folder / name, inputs) for name in ("python", "commands", "dagster")]
    print_header(f"Seconds for {rows:,} rows", "Bare", "Python", "Command line", "Dagster")
    with Project.open(files[0]) as project, LocalRuns.open(files[2]) as runs:
        for each in _features():
            command = partial(_command, command=each.command)
            ways = (each.bare, inputs), (each.python, project), (command, files[1]), (each.dagster, runs)
            print_row(f"`{each.command}`", *(figure(timed(step, on).seconds) if step else "" for step, on in ways))
    for file in files:
        with Project.open(file) as project:
            counts = {len(project.table(name).scan(columns=["ticket"]).to_arrow()) for name in project.config.tables}
        if counts != {rows}:
            raise SystemExit(f"A table of {file.parent.name} does not have {rows:,} rows.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000], help="(default: %(default)s)")
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            run(Path(folder), rows)


if __name__ == "__main__":
    main()
