"""Checks a table against the workload's right final state."""

import tempfile
from pathlib import Path

import duckdb
from orders import EXPECTED

from lakewright.table import Table

# The number of rows, and the sum of a 64-bit hash of each whole row: equal rows in any order give equal sums.
Fingerprint = tuple[int, int]


def _fingerprint(query: str, **views: object) -> Fingerprint:
    with tempfile.TemporaryDirectory() as scratch, duckdb.connect(config={"temp_directory": scratch}) as database:
        database.execute("SET enable_progress_bar = false")
        for name, view in views.items():
            database.register(name, view)
        return database.execute(f"SELECT count(*), sum(hash(r)::HUGEINT) FROM ({query}) r").fetchall()[0]


def expected_rows(workload: Path) -> Fingerprint:
    return _fingerprint(EXPECTED.format(out=str(workload).replace("'", "''")))


def check_rows(location: Path, expected: Fingerprint) -> None:
    found = _fingerprint("FROM scan", scan=Table.open(location).scan().to_reader())
    if found != expected:
        raise RuntimeError(f"The table's {found[0]} rows differ from the {expected[0]} expected ones.")
