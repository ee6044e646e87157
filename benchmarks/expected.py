"""Checks a table against the workload's right final state."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.orders import EXPECTED
from lakewright.table import Table

if TYPE_CHECKING:
    import duckdb

# The number of rows, and the sum of a 64-bit hash of each whole row: equal rows in any order give equal sums.
Fingerprint = tuple[int, int]


@contextmanager
def database(**views: object) -> Iterator["duckdb.DuckDBPyConnection"]:
    import duckdb  # not at the top, where it would count in the memory of every measured process

    with tempfile.TemporaryDirectory() as scratch, duckdb.connect(config={"temp_directory": scratch}) as sql:
        sql.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        for name, view in views.items():
            sql.register(name, view)
        yield sql


def _escaped(path: Path) -> str:
    return str(path).replace("'", "''")


def rows_of(files: Sequence[Path]) -> str:
    quoted = ", ".join(f"'{_escaped(file)}'" for file in files)
    return f"read_parquet([{quoted}], hive_partitioning = false)"


def expected_query(workload: Path, batches: int | None = None, key: str = "order_id", has_deletes: bool = True) -> str:
    """`EXPECTED`, after all batches or the first few. `key` lists the key's columns."""
    query = EXPECTED.replace("PARTITION BY order_id", f"PARTITION BY {key}")
    query = query if has_deletes else query.replace("WHERE NOT deleted", "")
    if batches is not None:
        files = [*workload.glob("initial/*.parquet"), *sorted(workload.glob("changes/*.parquet"))[:batches]]
        return query.replace("read_parquet('{out}/*/*.parquet')", rows_of(files))
    return query.format(out=_escaped(workload))


def fingerprint(query: str, **views: object) -> Fingerprint:
    with database(**views) as sql:
        return sql.execute(f"SELECT count(*), sum(hash(r)::HUGEINT) FROM ({query}) r").fetchall()[0]


def expected_rows(workload: Path, batches: int | None = None, key: str = "order_id") -> Fingerprint:
    return fingerprint(expected_query(workload, batches, key))


def expected_rows_of_large(workload: Path) -> Fingerprint:
    """The same as `expected_rows`, but only changed keys are ranked: the load has each key once, and no delete."""
    initial, changes = (rows_of(list(workload.glob(f"{part}/*.parquet"))) for part in ("initial", "changes"))
    touched = f"(SELECT * FROM {initial} a SEMI JOIN {changes} b USING (order_id) UNION ALL FROM {changes})"
    ranked = EXPECTED.replace("read_parquet('{out}/*/*.parquet')", touched)
    return fingerprint(f"SELECT * FROM {initial} a ANTI JOIN {changes} b USING (order_id) UNION ALL {ranked}")


def check_rows(location: Path | str, expected: Fingerprint) -> None:
    found = fingerprint("FROM scan", scan=Table.open(location).scan().to_reader())
    if found != expected:
        raise RuntimeError(f"The table's {found[0]} rows differ from the {expected[0]} expected ones.")


def row_hashes(query: str, **views: object) -> np.ndarray:
    with database(**views) as sql:
        return np.sort(sql.execute(f"SELECT hash(r) AS h FROM ({query}) r").fetchnumpy()["h"])


def differences(found: np.ndarray, expected: np.ndarray) -> dict[str, int]:
    """Of two results of `row_hashes`. A row with a wrong value counts as one extra and one missing."""
    is_found = np.searchsorted(found, expected, "right") > np.searchsorted(found, expected, "left")
    common = int(is_found.sum())
    return {"rows": len(found), "extra": len(found) - common, "missing": len(expected) - common}
