"""A reading takes all rows of a database's table and then all of ours, and leaves their digests in scratch files.

The database's rows take the path of a load, so both sides are compared as the table stores them.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.column_names import clean_name
from lakewright.config.project import TableConfig
from lakewright.config.table import TableContract
from lakewright.errors import ConfigError, DataError
from lakewright.execution.memory import release_free_memory
from lakewright.execution.sql import Workspace
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.reader import BatchReader, infer_source
from lakewright.ingest.subscriptions import subscribe
from lakewright.ingest.transform.lineage import columns_worked_on
from lakewright.ingest.transform.query import transform
from lakewright.ingest.typing.evolution import with_declared
from lakewright.ingest.typing.spellings import Spellings
from lakewright.ingest.verification.digests import Compared, Digests, key_texts
from lakewright.schema.evolve import evolve_field
from lakewright.schema.meta import HUDI_DELETE_MARKER, nullable
from lakewright.schema.names import fold
from lakewright.schema.roles import delete_markers
from lakewright.snapshot.snapshot import Snapshot
from lakewright.sources.database.source import DatabaseSource
from lakewright.sources.rows import NOTE_PREFIX, Rejected, Rows
from lakewright.sources.source import SourceContext
from lakewright.table import Table


@dataclass(frozen=True)
class Reading:
    began: Snapshot  # the table before the database was read
    schema: pa.Schema  # the columns that the table needs for the database's rows
    spellings: Spellings  # with what those rows have added
    theirs: Digests
    ours: Digests
    unstorable: Sequence[Rejected]
    unstorable_keys: Sequence[str | None]  # None where the key is what is wrong with the row

    @property
    def columns(self) -> pa.Schema:
        return self.theirs.compared.columns

    @property
    def is_equal(self) -> bool:
        return not self.unstorable and self.theirs.total == self.ours.total


def read_both(config: TableConfig, table: Table, digests: Callable[[Compared], Digests], space: Workspace) -> Reading:
    assert config.verify
    contract, source, subscription = config.contract, DatabaseSource(config.verify, SourceContext()), subscribe(config)
    identity, began = list(dict.fromkeys(subscription.roles.identity)), Snapshot.load(table.context.storage)
    if (inferred := infer_source(config, source)).errors:
        raise inferred.errors[0]
    given = set(map(fold, inferred.schema.names))
    reader = BatchReader(config, config.verify, source.whole_table(subscription), Spellings.of(began))
    documents = {fold(clean_name(name)) for name in source.json_columns(subscription)}

    def digest_source(schema: pa.Schema) -> tuple[pa.Schema, Digests, list[Rejected]]:
        names = [name for name in schema.names if fold(name) in given and not name.startswith(NOTE_PREFIX)]
        names = [name for name in names if name not in (HUDI_DELETE_MARKER, contract.delete_marker)]
        if absent := [name for name in identity if name not in names]:
            raise ConfigError(f"the database gives no column {absent[0]!r}. Derive it in a `transform`.")
        theirs = digests(Compared(nullable(pa.schema(map(schema.field, names))), identity, documents))
        with closing(reader.rows(schema, rejects := Rejects())) as rows:
            theirs.write(batch.select(names) for batch in _live(rows, contract))
        return schema, theirs, rejects.rows

    # A column that no change has brought yet widens the schema, and is null in the table.
    schema, theirs, unstorable = reader.with_fitting_schema(with_declared(config, began.schema), digest_source)
    release_free_memory()
    columns, ours = theirs.compared.columns, digests(theirs.compared)
    stored = [name for name in table.schema.names if name in columns.names]
    with table.scan(columns=[*stored, *ours.meta_columns]).to_reader() as batches:
        ours.write(_widened(batch, columns, ours.meta_columns) for batch in batches)
    bad_rows, query = [json.loads(row.raw) for row in unstorable], config.verify.transform
    if query and not columns_worked_on(query).isdisjoint(map(fold, identity)):
        bad_rows = [_transformed(row, source.schema(subscription), query, space) for row in bad_rows]
    keys = _keys_of(bad_rows, pa.schema(map(schema.field, identity)))
    return Reading(began, schema, reader.spellings, theirs, ours, unstorable, keys)


def last_commit(snapshot: Snapshot) -> str:
    return max(snapshot.timeline.commits, default="0")


def _live(batches: Iterable[pa.RecordBatch], contract: TableContract) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        markers = [batch[name].fill_null(False) for name in delete_markers(batch.schema, contract)]
        yield batch.filter(pc.invert(reduce(pc.or_, markers))) if markers else batch


def _widened(batch: pa.RecordBatch, columns: pa.Schema, meta_columns: Sequence[str]) -> pa.RecordBatch:
    given = dict(zip(batch.schema.names, batch.columns, strict=True))
    widened = {each.name: evolve_field(given, batch.num_rows, each, {}) for each in columns}
    return pa.record_batch(widened | {name: given[name] for name in meta_columns})


def _keys_of(rows: Sequence[Mapping[str, object]], key: pa.Schema) -> list[str | None]:
    keys: list[str | None] = [None] * len(rows)
    for number, row in enumerate(rows):
        given = {fold(clean_name(name)): value for name, value in row.items()}
        values = [_as_type(given.get(fold(field.name)), field.type) for field in key]
        if not any(each.null_count for each in values):
            keys[number] = key_texts(pa.record_batch(values, names=key.names), key.names)[0].as_py()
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
