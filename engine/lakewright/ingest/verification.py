"""This module compares a table with its source database, by key and row hash.

The database's rows take the path of a load, so both sides are compared as the table stores them. Only keys and hashes
are kept, in scratch files, and DuckDB joins those within its memory limit.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Literal

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.config.project import TableConfig
from lakewright.config.table import TableContract
from lakewright.errors import ConfigError, StorageError
from lakewright.execution.sql import Workspace, cause, path_literal
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.reader import BatchReader, infer_source
from lakewright.ingest.subscriptions import error_context, subscribe
from lakewright.ingest.tables import open_table
from lakewright.ingest.typing.evolution import with_declared
from lakewright.ingest.typing.spellings import Spellings
from lakewright.schema.evolve import evolve_field
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.schema.names import fold
from lakewright.schema.roles import delete_markers
from lakewright.sources.database.source import DatabaseSource
from lakewright.sources.rows import NOTE_PREFIX
from lakewright.sources.source import SourceContext

_DIGESTS = pa.schema({"key": pa.string(), "hash": pa.binary()})


@dataclass(frozen=True, slots=True)
class Difference:
    """A key is `missing` from the table, `extra` in it, or `changed`. One of several columns is spelt `a:1,b:2`."""

    key: str
    kind: Literal["missing", "extra", "changed"]


@dataclass(frozen=True, slots=True)
class Verification:
    table: str
    columns: tuple[str, ...]  # those that were compared
    source_rows: int
    table_rows: int
    missing: int
    extra: int
    changed: int
    differences: tuple[Difference, ...]  # the first ones
    unstorable: int  # rows of the database that no table could hold as they are
    first_unstorable: str | None

    @property
    def is_equal(self) -> bool:
        return not (self.missing or self.extra or self.changed or self.unstorable)


def verify_table(config: TableConfig, limit: int = 100) -> Verification:
    """List at most `limit` keys. Changes that are still on their way count as differences."""
    if config.verify is None:
        raise ConfigError(
            f"Table {config.name!r} names no database to compare with. Give it `verify: {{database: {{url: ..., "
            "table: ...}}`, or an `initial_load` from a database."
        )
    table, contract, source = open_table(config), config.contract, DatabaseSource(config.verify, SourceContext())
    with closing(Workspace(config.folder)) as workspace, error_context(config, config.verify.name):
        theirs, ours = workspace.scratch / "source.parquet", workspace.scratch / "table.parquet"
        if (inferred := infer_source(config, source)).errors:
            raise inferred.errors[0]
        given = set(map(fold, inferred.schema.names))
        reader = BatchReader(config, config.verify, source.whole_table(), Spellings.load(table))

        def digest_source(schema: pa.Schema) -> tuple[pa.Schema, list[str], int, Rejects]:
            names = [name for name in schema.names if fold(name) in given and not name.startswith(NOTE_PREFIX)]
            names = [name for name in names if name not in (HUDI_DELETE_MARKER, contract.delete_marker)]
            with closing(reader.rows(schema, rejects := Rejects())) as rows:
                return schema, names, _digest(_live(rows, contract), names, config, theirs, workspace), rejects

        try:
            # A column that no change has brought yet widens the schema, and is null in the table.
            stored = with_declared(config, table.schema)
            schema, names, source_rows, rejects = reader.with_fitting_schema(stored, digest_source)
            with table.scan(columns=[name for name in table.schema.names if name in names]).to_reader() as batches:
                table_rows = _digest(_widened(batches, schema, names), names, config, ours, workspace)
            counts, differences = _compare(theirs, ours, limit, workspace)
        except duckdb.Error as error:
            raise StorageError(f"The comparison failed: {cause(error)}. Is the temporary folder full?") from error
    first = next((f"{row.raw[:200].decode(errors='replace')}: {row.reason}" for row in rejects.rows), None)
    totals = counts["missing"], counts["extra"], counts["changed"]
    return Verification(
        config.name, tuple(names), source_rows, table_rows, *totals, differences, len(rejects.rows), first
    )


def _live(batches: Iterable[pa.RecordBatch], contract: TableContract) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        markers = [batch[name].fill_null(False) for name in delete_markers(batch.schema, contract)]
        yield batch.filter(pc.invert(reduce(pc.or_, markers))) if markers else batch


def _widened(batches: Iterable[pa.RecordBatch], schema: pa.Schema, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        given = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield pa.record_batch([evolve_field(given, batch.num_rows, schema.field(n), {}) for n in names], names=names)


def _digest(
    batches: Iterable[pa.RecordBatch], names: list[str], config: TableConfig, path: Path, workspace: Workspace
) -> int:
    """Write each row's key and hash, and return how many there were. The query sees no column's own name."""
    numbered = [f"c{number}" for number in range(len(names))]
    identity = list(dict.fromkeys(subscribe(config).roles.identity))
    if absent := [name for name in identity if name not in names]:
        raise ConfigError(f"the database gives no column {absent[0]!r}. Derive it in a `transform`.")
    query = f"SELECT unhex(md5(struct_pack({', '.join(numbered)})::VARCHAR)) FROM batch"
    count = 0
    with pq.ParquetWriter(path, _DIGESTS) as writer, workspace.connect() as connection:
        for batch in batches:
            connection.register("batch", pa.table([batch[name] for name in names], names=numbered))
            hashes = connection.sql(query).to_arrow_table().column(0).cast(pa.binary())
            writer.write(pa.table([_keys(batch, identity), hashes], schema=_DIGESTS))
            count += batch.num_rows
    return count


def _keys(batch: pa.RecordBatch, columns: Sequence[str]) -> pa.Array:
    texts = [batch[name].cast(pa.string()).fill_null("") for name in columns]
    if len(columns) == 1:
        return texts[0]
    parts = (part for name, text in zip(columns, texts, strict=True) for part in (f",{name}:", text))
    return pc.utf8_slice_codeunits(pc.binary_join_element_wise(*parts, ""), 1)


def _compare(theirs: Path, ours: Path, limit: int, workspace: Workspace) -> tuple[Counter[str], tuple[Difference, ...]]:
    with workspace.connect() as connection:
        connection.execute(f"""
            CREATE TEMPORARY TABLE differences AS
            SELECT DISTINCT key,
                CASE WHEN ours.hash IS NULL THEN 'missing' WHEN theirs.hash IS NULL THEN 'extra' ELSE 'changed' END kind
            FROM read_parquet({path_literal(theirs)}) theirs
            FULL JOIN read_parquet({path_literal(ours)}) ours USING (key)
            WHERE theirs.hash IS DISTINCT FROM ours.hash
        """)
        counts = dict(connection.sql("SELECT kind, count(*) FROM differences GROUP BY kind").fetchall())
        first = connection.execute("FROM differences ORDER BY length(key), key LIMIT ?", [limit]).fetchall()
    return Counter(counts), tuple(Difference(*row) for row in first)
