"""This module compares a table with its source database, by key and row hash.

The database's rows take the path of a load, so both sides are compared as the table stores them. Only keys and hashes
are kept, in scratch files, and DuckDB groups those within a memory limit.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Literal, NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.config.column_names import clean_name
from lakewright.config.project import TableConfig
from lakewright.config.table import TableContract
from lakewright.errors import ConfigError, DataError, StorageError
from lakewright.execution.sql import Workspace, path_literal
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.reader import BatchReader, infer_source
from lakewright.ingest.subscriptions import error_context, subscribe
from lakewright.ingest.tables import open_table
from lakewright.ingest.transform.lineage import columns_worked_on
from lakewright.ingest.transform.query import transform
from lakewright.ingest.typing.evolution import with_declared
from lakewright.ingest.typing.spellings import Spellings
from lakewright.schema.evolve import evolve_field
from lakewright.schema.meta import HUDI_DELETE_MARKER
from lakewright.schema.names import fold
from lakewright.schema.roles import delete_markers
from lakewright.sources.database.columns import compact_json
from lakewright.sources.database.source import DatabaseSource
from lakewright.sources.rows import NOTE_PREFIX, Rejected, Rows
from lakewright.sources.source import SourceContext

_DIGESTS = pa.schema({"key": pa.string(), "hash": pa.uint64()})
_MEMORY_LIMIT = "400MB"


@dataclass(frozen=True, slots=True)
class Difference:
    """A key is `missing` from the table, `extra` in it, `changed`, or `repeated` on either side.

    One of several columns is spelt `a:1,b:2`. The key is empty for a row that has none.
    """

    key: str
    kind: Literal["missing", "extra", "changed", "repeated"]
    reason: str = ""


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
    unstorable: int  # rows of the database that the table cannot store, which are among the missing
    first_unstorable: str | None
    repeated: int = 0

    @property
    def is_equal(self) -> bool:
        return not (self.missing or self.extra or self.changed or self.repeated)


class _Digest(NamedTuple):
    """Two sides that agree in both of these hold the same rows."""

    rows: int
    sum_of_hashes: int


def verify_table(config: TableConfig, limit: int = 100) -> Verification:
    """List at most `limit` keys. Changes that are still on their way count as differences."""
    if config.verify is None:
        raise ConfigError(
            f"Table {config.name!r} names no database to compare with. Give it `verify: {{database: {{url: ..., "
            "table: ...}}`, or an `initial_load` from a database."
        )
    table, contract, source = open_table(config), config.contract, DatabaseSource(config.verify, SourceContext())
    subscription = subscribe(config)
    identity = list(dict.fromkeys(subscription.roles.identity))
    with closing(Workspace(config.folder)) as workspace, error_context(config, config.verify.name):
        theirs, ours = workspace.scratch / "source.parquet", workspace.scratch / "table.parquet"
        if (inferred := infer_source(config, source)).errors:
            raise inferred.errors[0]
        given = set(map(fold, inferred.schema.names))
        reader = BatchReader(config, config.verify, source.whole_table(subscription), Spellings.load(table))
        documents = {fold(clean_name(name)) for name in source.json_columns(subscription)}

        def digest_source(schema: pa.Schema) -> tuple[pa.Schema, list[str], _Digest, list[Rejected]]:
            names = [name for name in schema.names if fold(name) in given and not name.startswith(NOTE_PREFIX)]
            names = [name for name in names if name not in (HUDI_DELETE_MARKER, contract.delete_marker)]
            if absent := [name for name in identity if name not in names]:
                raise ConfigError(f"the database gives no column {absent[0]!r}. Derive it in a `transform`.")
            with closing(reader.rows(schema, rejects := Rejects())) as rows:
                live = (batch.select(names) for batch in _live(rows, contract))
                return schema, names, _digest(live, identity, documents, theirs), rejects.rows

        # A column that no change has brought yet widens the schema, and is null in the table.
        stored = with_declared(config, table.schema)
        schema, names, of_source, unstorable = reader.with_fitting_schema(stored, digest_source)
        with table.scan(columns=[name for name in table.schema.names if name in names]).to_reader() as batches:
            of_table = _digest(_widened(batches, schema, names), identity, documents, ours)
        counts, differences = Counter[str](), tuple[Difference, ...]()
        if unstorable or of_source != of_table:
            bad_rows, query = [json.loads(row.raw) for row in unstorable], config.verify.transform
            if query and not columns_worked_on(query).isdisjoint(map(fold, identity)):
                bad_rows = [_transformed(row, source.schema(subscription), query, workspace) for row in bad_rows]
            keys = _keys_of(bad_rows, pa.schema(schema.field(name) for name in identity))
            counts, differences = _compare(theirs, ours, keys, unstorable, limit, workspace)
    return Verification(
        config.name,
        tuple(names),
        of_source.rows + len(unstorable),
        of_table.rows,
        *(counts["missing"], counts["extra"], counts["changed"]),
        differences,
        len(unstorable),
        next((f"{row.position}, {row.reason}" for row in unstorable), None),
        counts["repeated"],
    )


def _live(batches: Iterable[pa.RecordBatch], contract: TableContract) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        markers = [batch[name].fill_null(False) for name in delete_markers(batch.schema, contract)]
        yield batch.filter(pc.invert(reduce(pc.or_, markers))) if markers else batch


def _widened(batches: Iterable[pa.RecordBatch], schema: pa.Schema, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        given = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield pa.record_batch([evolve_field(given, batch.num_rows, schema.field(n), {}) for n in names], names=names)


def _digest(batches: Iterable[pa.RecordBatch], key: Sequence[str], documents: Collection[str], path: Path) -> _Digest:
    """Write each row's key and hash. The spaces in the JSON of the columns in `documents` do not count."""
    import polars as pl  # Slow to import, and Arrow has no hash.

    rows = total = 0
    try:
        with pq.ParquetWriter(path, _DIGESTS, use_dictionary=False, write_statistics=False) as writer:
            for batch in batches:
                columns = {
                    name: compact_json(values) if fold(name) in documents and values.type == pa.string() else values
                    for name, values in zip(batch.schema.names, batch.columns, strict=True)
                }
                hashes = pl.DataFrame(pa.table(columns)).hash_rows().hash()
                writer.write(pa.table([_keys(batch, key), hashes.to_arrow()], schema=_DIGESTS))
                rows, total = rows + batch.num_rows, (total + int(hashes.to_numpy().sum())) % 2**64
    except OSError as error:
        raise _scratch_failure(error) from None
    return _Digest(rows, total)


def _keys(batch: pa.RecordBatch, columns: Sequence[str]) -> pa.Array:
    texts = [batch[name].cast(pa.string()).fill_null("") for name in columns]
    if len(columns) == 1:
        return texts[0]
    parts = (part for name, text in zip(columns, texts, strict=True) for part in (f",{name}:", text))
    return pc.utf8_slice_codeunits(pc.binary_join_element_wise(*parts, ""), 1)


def _keys_of(rows: Sequence[Mapping[str, object]], key: pa.Schema) -> list[str | None]:
    """Return the key of each row that cannot be stored, or None where that is what is wrong with it."""
    keys: list[str | None] = [None] * len(rows)
    for number, row in enumerate(rows):
        given = {fold(clean_name(name)): value for name, value in row.items()}
        values = [_as_type(given.get(fold(field.name)), field.type) for field in key]
        if not any(each.null_count for each in values):
            keys[number] = _keys(pa.record_batch(values, names=key.names), key.names)[0].as_py()
    return keys


def _transformed(row: Mapping[str, object], given: pa.Schema, query: str, workspace: Workspace) -> dict[str, object]:
    """Run the query on a row whose bad values are null."""
    batch = pa.record_batch([_as_type(row.get(field.name), field.type) for field in given], schema=given)
    with suppress(DataError):
        result = transform(Rows(given, lambda: iter([batch]), is_text=False), query, workspace)
        return next((row for batch in result.batches() for row in batch.to_pylist()), {})
    return {}


def _as_type(value: object, kind: pa.DataType) -> pa.Array:
    with suppress(pa.ArrowException):
        return pa.array([None if value is None else str(value)], pa.string()).cast(kind)
    return pa.nulls(1, kind)


def _compare(
    theirs: Path, ours: Path, keys: Sequence[str | None], unstorable: Sequence[Rejected], limit: int, space: Workspace
) -> tuple[Counter[str], tuple[Difference, ...]]:
    reasons = pa.array([f"it cannot be stored: {row.reason}" for row in unstorable], pa.string())
    try:
        with space.connect() as connection:
            connection.register("unstorable", pa.table({"key": pa.array(keys, pa.string()), "reason": reasons}))
            connection.execute(f"""
                SET memory_limit = '{_MEMORY_LIMIT}';
                CREATE TEMPORARY TABLE differences AS
                WITH sides AS (
                    SELECT key, hash, 1 AS theirs FROM read_parquet({path_literal(theirs)})
                    UNION ALL SELECT key, hash, 0 FROM read_parquet({path_literal(ours)})
                ), by_key AS (
                    SELECT key, sum(theirs) AS theirs, count(*) - sum(theirs) AS ours FROM sides GROUP BY key
                    HAVING sum(2 * theirs - 1) <> 0 OR sum(hash::HUGEINT * (2 * theirs - 1)) <> 0
                )
                SELECT key,
                    CASE WHEN ours = 0 THEN 'missing' WHEN theirs = 0 THEN 'extra'
                        WHEN theirs + ours > 2 THEN 'repeated' ELSE 'changed' END AS kind,
                    if(greatest(theirs, ours) > 1, format('the database has {{}}, the table {{}}', theirs, ours), '')
                FROM by_key ANTI JOIN unstorable USING (key)
                UNION ALL SELECT coalesce(key, ''), 'missing', reason FROM unstorable
            """)
            counts = dict(connection.sql("SELECT kind, count(*) FROM differences GROUP BY kind").fetchall())
            first = connection.execute("FROM differences ORDER BY length(key), key LIMIT ?", [limit]).fetchall()
    except duckdb.Error as error:
        raise _scratch_failure(error) from None
    return Counter(counts), tuple(Difference(*row) for row in first)


def _scratch_failure(error: Exception) -> StorageError:
    """DuckDB's own message may quote a key."""
    return StorageError(f"The comparison failed ({type(error).__name__}). Is the temporary folder full?")
