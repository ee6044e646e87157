"""`lakewright validate` checks a table's folder, contract and sources here, and writes nothing."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import combinations, islice

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.column_types import type_name
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import POSITION
from lakewright.errors import ConfigError, LakewrightError, StorageError
from lakewright.ingest.alterations import altered_schema
from lakewright.ingest.loop import no_match_error
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.reader import BatchReader
from lakewright.ingest.subscriptions import all_sources, current_subscription, error_context
from lakewright.ingest.tables import new_schema, open_if_created, storage_of
from lakewright.ingest.transform.query import check_query
from lakewright.ingest.typing.comparability import OrderingSummary, mismatch
from lakewright.ingest.typing.spellings import Spellings
from lakewright.services.maintenance import check_policy
from lakewright.sources.source import ChangeBatch, Source
from lakewright.table import Table

SAMPLE_ROWS = 1_000_000
_SHOWN = 3


@dataclass(slots=True)
class SourceCheck:
    name: str
    files: int | None = None  # that match, taken or not
    rows_checked: int = 0  # of its next batch
    rows_bad: int = 0  # of those, the ones that would be set aside
    first_bad: str | None = None
    samples: dict[str, list[str]] = field(default_factory=dict)  # key and ordering values, as they would be stored


@dataclass(slots=True)
class TableCheck:
    """`validate` found this. `columns` are the types that the table would have after each source's next batch."""

    table: str
    location: str
    exists: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    stored: dict[str, list[str]] = field(default_factory=dict)  # some of the table's own key and ordering values
    sources: list[SourceCheck] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class _Sample:
    """This holds a few key and ordering values of a source or the table, and the range of its ordering values."""

    def __init__(self, config: TableConfig) -> None:
        self.columns = dict.fromkeys([*config.contract.key, *config.contract.ordering])
        self.rows = 0
        self.shown: dict[str, list[str]] = {}
        self.summaries = {name: OrderingSummary() for name in config.contract.compared if name != POSITION}

    def add(self, rows: pa.RecordBatch) -> None:
        self.rows += rows.num_rows
        for name in self.columns:
            if len(shown := self.shown.setdefault(name, [])) < _SHOWN:
                shown += pc.drop_null(rows[name])[: _SHOWN - len(shown)].cast(pa.string()).to_pylist()
        for name, summary in self.summaries.items():
            summary.add(rows[name])


def check_table(config: TableConfig) -> TableCheck:
    check = TableCheck(config.name, config.location)
    samples: dict[str, _Sample] = {}
    with all_sources(config) as sources:
        try:
            table = open_if_created(config)
            check.exists = table is not None
            check.problems += _location_problems(config, check.exists)
            schema = altered_schema(config, table) if table else new_schema(config, sources)
            if table:
                samples["the table"] = sample = _Sample(config)
                with table.scan(columns=list(sample.columns)).to_reader() as reader:
                    for rows in islice(filter(len, reader), 1):
                        sample.add(rows)
                check.stored = sample.shown
        except LakewrightError as error:
            check.problems.append(str(error))
            return check
        for source in sources:
            try:
                with error_context(config, source.name):
                    found = SourceCheck(source.name)
                    if (batch := _next_batch(config, source, table, found)) and schema:
                        reader = BatchReader(config, source.config, batch, Spellings.load(table))
                        samples[repr(source.name)], schema = _sample(config, source, reader, schema, found)
                    check.sources.append(found)
            except LakewrightError as error:
                check.problems.append(str(error))
    check.problems += _mismatches(samples)
    try:
        if not check.problems:
            check_policy(config.policy, schema, config.contract)
    except ConfigError as error:
        check.problems += str(error).splitlines()
    check.columns = {column.name: type_name(column.type) for column in schema or ()}
    return check


def _mismatches(samples: dict[str, _Sample]) -> Iterator[str]:
    for (one, first), (other, second) in combinations(samples.items(), 2):
        for name, summary in first.summaries.items():
            if problem := mismatch(summary, second.summaries[name]):
                examples = f"{summary.example} in {one} and {second.summaries[name].example} in {other}"
                yield f"The ordering column {name!r} holds {examples}: {problem}."


def _location_problems(config: TableConfig, is_table: bool) -> list[str]:
    storage = storage_of(config)
    try:
        storage.check_access()
    except StorageError as error:
        return [str(error)]
    if not is_table and any(entry.name != ".hoodie" for entry in storage.list("")):
        return [f"{config.location} holds files, but no Hudi table. Give the table an empty folder."]
    return []


def _next_batch(config: TableConfig, source: Source, table: Table | None, found: SourceCheck) -> ChangeBatch | None:
    if source.config.transform:
        check_query(source.config.transform)
    subscription = current_subscription(config, source.config, table)
    if source.config.files:
        found.files = len(source.chunks(subscription))
        if source.name == INITIAL_LOAD and not found.files and subscription.checkpoint is None:
            raise no_match_error(source.config)
    if (batch := source.next_batch(subscription)) is None and source.config.kafka:
        source.lag(subscription)  # which refuses a topic that ingestion would only wait for
    return batch


def _sample(
    config: TableConfig, source: Source, reader: BatchReader, schema: pa.Schema, found: SourceCheck
) -> tuple[_Sample, pa.Schema]:
    """Read the start of a batch, note its counts in `found`, and return its sample with the schema that it needs."""

    def attempt(schema: pa.Schema) -> tuple[_Sample, pa.Schema]:
        sample, rejects = _Sample(config), Rejects(source.config)
        with closing(reader.rows(schema, rejects)) as batches:
            while sample.rows < SAMPLE_ROWS and (rows := next(batches, None)) is not None:
                sample.add(rows)
        rejects.check()
        found.rows_checked, found.rows_bad = sample.rows + len(rejects.rows), len(rejects.rows)
        found.first_bad = next((f"{row.position}, {row.reason}" for row in rejects.rows), None)
        found.samples = sample.shown
        return sample, schema

    return reader.with_fitting_schema(schema, attempt)
