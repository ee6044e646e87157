"""A load from PostgreSQL, `verify` and its repairs, against binary COPY of the same table to nowhere.

Run it from the repository as `python -m benchmarks.database`. It starts PostgreSQL, and needs `pg_config` on PATH.
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from benchmarks.measuring import Measure, figure, measure, print_header, print_row, typical, verdict
from lakewright.project import Project
from tests.support.postgres import USER, Database, running_postgres

COPY, LOAD, VERIFY = "Binary `COPY` to nowhere", "Load", "`verify`"
TARGETS = {LOAD: 3, VERIFY: 4}
MOST_MB = 1_000
ORDERS = """
    CREATE UNLOGGED TABLE orders AS SELECT
        n AS id,
        (n * 7919 % 100000)::int AS customer_id,
        (ARRAY['created', 'paid', 'shipped'])[n % 3 + 1] AS status,
        (ARRAY['eu', 'us', 'ap', 'sa'])[n % 4 + 1] AS region,
        (n * 104729 % 1000000 / 100.0)::numeric(12,2) AS amount,
        (n % 9)::smallint AS quantity,
        sin(n) AS score,
        n % 2 = 0 AS is_paid,
        date '2026-01-01' + (n % 365)::int AS due,
        timestamptz '2026-01-01' + n * interval '1.000123 seconds' AS created,
        md5(n::text)::uuid AS token,
        md5((-n)::text) AS note
    FROM generate_series(1, {rows}::bigint) n
"""


def copy(database: Database) -> None:
    login = ["--host=127.0.0.1", f"--port={database.port}", f"--username={USER}", f"--dbname={database.name}"]
    command = [
        "psql",
        "--no-psqlrc",
        *login,
        f"--output={os.devnull}",
        "--command=COPY orders TO STDOUT (FORMAT binary)",
    ]
    subprocess.run(command, check=True)


def load(folder: Path) -> None:
    with Project.open(folder) as project:
        for _ in project.load("orders"):
            pass


def verify(folder: Path, rows: int) -> None:
    with Project.open(folder) as project:
        found = project.sources("orders").verify()
    if not found.is_equal or found.table_rows != rows:
        raise SystemExit("The table's rows are not the database's.")


def repair(folder: Path, rows: int) -> None:
    with Project.open(folder) as project:
        done = project.sources("orders").repair()
    if done.before.changed != rows or not done.after.is_equal:
        raise SystemExit("The repair did not mend the rows that were changed.")


@contextmanager
def project_of(database: Database) -> Iterator[Path]:
    table = {"key": "id", "initial_load": {"database": {"url": database.url, "table": "orders"}}}
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "lakewright.yaml").write_text(yaml.safe_dump({"tables": {"orders": table}}))
        yield Path(scratch)


def run(database: Database, rows: int) -> dict[str, Measure]:
    with project_of(database) as folder:
        return {COPY: measure(copy, database), LOAD: measure(load, folder), VERIFY: measure(verify, folder, rows)}


def repairs(database: Database, rows: int) -> Iterator[tuple[str, Measure]]:
    """These come last, since they change the database."""
    with project_of(database) as folder:
        load(folder)
        for step, every in (("A repair of one row in a hundred", 100), ("A repair of every row", 1)):
            database.run(f"UPDATE orders SET quantity = quantity + 1 WHERE id % {every} = 0", "VACUUM FULL orders")
            yield step, measure(repair, folder, rows // every)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    with running_postgres() as server:
        database = server.new_database()
        database.run(ORDERS.format(rows=given.rows), "ALTER TABLE orders ADD PRIMARY KEY (id)", "VACUUM ANALYZE orders")
        runs = [run(database, given.rows) for _ in range(given.runs)]
        repaired = dict(repairs(database, given.rows))
    bare = typical([each[COPY] for each in runs]).seconds
    print_header("Step", "Seconds", "Our CPU seconds", "Against `COPY`", "Target", "Peak MB")
    print_row(COPY, figure(bare), "", "", "", "")
    for step, took in ({step: typical([each[step] for each in runs]) for step in TARGETS} | repaired).items():
        times, peak = took.seconds / bare, verdict(f"{took.peak_mb:.0f}", took.peak_mb < MOST_MB)
        target = verdict(TARGETS[step], times <= TARGETS[step]) if step in TARGETS else ""
        print_row(step, *map(figure, (took.seconds, took.cpu_seconds, times)), target, peak)


if __name__ == "__main__":
    main()
