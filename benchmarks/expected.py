"""Checks a table against the workload's right final state."""

import tempfile
from pathlib import Path

import duckdb
from orders import EXPECTED

import lakewright as lw


def check_rows(table: lw.Table, workload: Path) -> int:
    """Return the number of rows. Raise unless they are exactly the expected ones, each once."""
    with tempfile.TemporaryDirectory() as scratch, duckdb.connect(config={"temp_directory": scratch}) as database:
        database.register("scan", table.scan().to_reader())
        database.execute("CREATE TABLE found AS FROM scan")
        database.execute("CREATE TABLE expected AS " + EXPECTED.format(out=str(workload).replace("'", "''")))
        [(rows, surplus, missing)] = database.execute(
            """
            SELECT (SELECT count(*) FROM found),
                   (SELECT count(*) FROM (FROM found EXCEPT ALL FROM expected)),
                   (SELECT count(*) FROM (FROM expected EXCEPT ALL FROM found))
            """
        ).fetchall()
    if surplus or missing:
        raise SystemExit(f"The table is wrong: {surplus} rows too many, {missing} missing.")
    return rows
