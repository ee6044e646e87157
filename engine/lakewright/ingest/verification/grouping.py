"""DuckDB groups the digests of both sides by key, within a memory limit, and says which keys differ and how."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.execution.batches import Mask
from lakewright.execution.memory import release_free_memory
from lakewright.execution.sql import Workspace, literal, path_literal
from lakewright.ingest.verification.digests import KeyFilter, scratch_failures
from lakewright.ingest.verification.readings import Reading
from lakewright.ingest.verification.reports import Difference, Verification

_MEMORY_LIMIT = "300MB"


class Differences(ExitStack):
    """The keys that differ in a first reading are suspects, and a second reading has the details of those."""

    def __init__(self, scratch: Path) -> None:
        super().__init__()
        self._scratch, self._suspects = scratch, scratch / "suspects.parquet"

    @scratch_failures()
    def suspect(self, first: Reading) -> KeyFilter:
        """They wait in a file, so that DuckDB holds no memory during the second reading."""
        with self._connect() as connection:
            connection.sql(_differing(first)).write_parquet(str(self._suspects))
        with pq.ParquetFile(self._suspects) as file:
            return KeyFilter(batch["key"] for batch in file.iter_batches(columns=["key"]))

    @cached_property
    def _connection(self) -> duckdb.DuckDBPyConnection:
        connection = self.enter_context(self._connect())
        return connection.execute(f"CREATE VIEW suspects AS FROM read_parquet({path_literal(self._suspects)})")

    @contextmanager
    def _connect(self) -> Iterator[duckdb.DuckDBPyConnection]:
        release_free_memory()
        with closing(Workspace(self._scratch)) as space, space.connect() as connection:
            yield connection.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'")

    @scratch_failures()
    def confirm(self, second: Reading, unchanged_since: str | None) -> int:
        """Keep the suspects that still differ, and count the others.

        Given a commit, keep only those that are as before in the table, and that no later one has written. A missing
        key may have come and gone, which leaves no trace, so it must be as before in the database too.
        """
        details = (
            "min(row) FILTER (theirs) AS their_row, min(row) FILTER (NOT theirs) AS our_row, max(commit) AS commit"
        )
        conditions = ["now.key = was.key"]
        if unchanged_since is not None:
            conditions += [f"now.{name} = was.{name}" for name in ("in_ours", "our_sum")]
            conditions += ["(now.in_ours > 0 OR now.their_sum = was.their_sum)"]
            conditions += [f"coalesce(now.commit, '') <= {literal(unchanged_since)}"]
        reasons = pa.array([f"it cannot be stored: {row.reason}" for row in second.unstorable], pa.string())
        keys = pa.array(second.unstorable_keys, pa.string())
        self._connection.register("unstorable", pa.table({"key": keys, "reason": reasons}))
        self._connection.execute(f"""
            CREATE TEMPORARY TABLE confirmed AS
            SELECT key, their_row, our_row,
                CASE WHEN in_ours = 0 THEN 'missing' WHEN in_theirs = 0 THEN 'extra'
                    WHEN in_theirs + in_ours > 2 THEN 'repeated' ELSE 'changed' END AS kind,
                if(greatest(in_theirs, in_ours) > 1,
                    format('the database has {{}}, the table {{}}', in_theirs, in_ours), '') AS reason
            FROM ({_differing(second, details)}) now SEMI JOIN suspects was ON {" AND ".join(conditions)}
            WHERE key NOT IN (SELECT key FROM unstorable WHERE key IS NOT NULL);
        """)
        query = "SELECT count(*) FROM suspects ANTI JOIN confirmed USING (key) ANTI JOIN unstorable USING (key)"
        return int(self._connection.sql(query).fetchall()[0][0])

    @scratch_failures()
    def described(self, second: Reading, totals: Verification, limit: int) -> Verification:
        """Add the confirmed differences to the report. List at most `limit` keys."""
        names, sql = second.columns.names, self._connection.execute
        sql(f"""
            CREATE TEMPORARY TABLE changed AS
            SELECT confirmed.key,
                list_filter(range({len(names)}), lambda n: a.columns[n + 1] <> b.columns[n + 1]) AS places
            FROM confirmed JOIN read_parquet({path_literal(second.theirs.path)}) a ON a.row = their_row
                JOIN read_parquet({path_literal(second.ours.path)}) b ON b.row = our_row
            WHERE kind = 'changed';
            CREATE TEMPORARY VIEW differences AS SELECT key, kind, reason FROM confirmed
            UNION ALL SELECT coalesce(key, ''), 'missing', reason FROM unstorable
        """)
        counts = Counter(dict(sql("SELECT kind, count(*) FROM differences GROUP BY kind").fetchall()))
        places = sql("SELECT n, count(*) FROM (SELECT unnest(places) n FROM changed) GROUP BY n ORDER BY 2 DESC, 1")
        by_column = {names[place]: rows for place, rows in places.fetchall()}
        first = "(FROM differences ORDER BY length(key), key LIMIT ?) LEFT JOIN changed USING (key)"
        listed = sql(f"SELECT key, kind, reason, coalesce(places, []) FROM {first} ORDER BY length(key), key", [limit])
        rows = listed.fetchall()
        differences = tuple(Difference(key, kind, why, tuple(names[n] for n in at)) for key, kind, why, at in rows)
        found = {kind: counts[kind] for kind in ("missing", "extra", "changed", "repeated")}
        return replace(totals, **found, differences=differences, changed_columns=by_column)  # type: ignore[arg-type]

    @scratch_failures()
    def rows_to_write(self, side: Literal["their_row", "our_row"], count: int) -> Mask:
        """Choose the database's rows that the table must take, or the table's that must go.

        A key that the database repeats has no one row to take.
        """
        kinds = "kind IN ('missing', 'changed') AND reason = ''" if side == "their_row" else "kind = 'extra'"
        chosen = np.zeros(count, np.bool_)
        for batch in self._connection.sql(f"SELECT {side} FROM confirmed WHERE {kinds}").to_arrow_reader():
            chosen[batch[0].to_numpy()] = True
        return chosen


def _differing(reading: Reading, details: str = "") -> str:
    return f"""
        SELECT key, count(*) FILTER (theirs) AS in_theirs, count(*) FILTER (NOT theirs) AS in_ours,
            sum(if(theirs, hash, 0)::HUGEINT) AS their_sum, sum(if(theirs, 0, hash)::HUGEINT) AS our_sum, {details}
        FROM (
            SELECT *, true AS theirs FROM read_parquet({path_literal(reading.theirs.path)})
            UNION ALL SELECT *, false FROM read_parquet({path_literal(reading.ours.path)})
        ) GROUP BY key HAVING in_theirs <> in_ours OR their_sum <> our_sum
    """
