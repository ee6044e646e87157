"""The check behind `lakewright validate`: a table's folder, contract and sources, with nothing written."""

import os
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from lakewright.config.column_types import type_name
from lakewright.config.location import is_url, options_for
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.errors import ConfigError, LakewrightError
from lakewright.ingest.batches import all_sources, blaming, no_match, no_side_file
from lakewright.ingest.evolution import with_declared
from lakewright.ingest.files import FilesSource
from lakewright.ingest.source import Batch, OutgrownError
from lakewright.ingest.tables import new_schema, open_if_created
from lakewright.ingest.transform import check_query
from lakewright.storage import open_storage
from lakewright.table import Table

SAMPLE_ROWS = 1_000_000


@dataclass(frozen=True, slots=True)
class SourceCheck:
    name: str
    files: int  # that match, taken or not
    rows_checked: int  # of its next batch


@dataclass(slots=True)
class TableCheck:
    """`columns` are the types that the table would have after the next batch of each source."""

    table: str
    location: str
    exists: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    sources: list[SourceCheck] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check_table(config: TableConfig) -> TableCheck:
    check = TableCheck(config.name, config.location)
    sources = all_sources(config)
    try:
        table = open_if_created(config)
        check.exists = table is not None
        check.problems += (_bucket_problems if is_url(config.location) else _folder_problems)(config, check.exists)
        schema = with_declared(config, table.schema) if table else new_schema(config, sources)
    except LakewrightError as error:
        check.problems.append(str(error))
        return check
    for source in sources:
        try:
            with blaming(config, source):
                batch, count = _next_batch(source, table), 0
                if batch and schema:
                    count, schema = _sample(batch, schema)
                check.sources.append(SourceCheck(source.name, len(source.files), count))
        except LakewrightError as error:
            check.problems.append(str(error))
    check.columns = {column.name: type_name(column.type) for column in schema or ()}
    return check


def _bucket_problems(config: TableConfig, is_table: bool) -> list[str]:
    entries = open_storage(config.location, options_for(config.location, config.storage_options)).list("")
    if not is_table and any(entry.name != ".hoodie" for entry in entries):
        return [f"{config.location} holds files, but no Hudi table. Give the table an empty folder."]
    return []


def _folder_problems(config: TableConfig, is_table: bool) -> list[str]:
    folder = Path(config.location)
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        return [f"{nearest} is not a folder that we may write in. Change its permissions, or the table's `path`."]
    if nearest == folder and not is_table and any(path.name != ".hoodie" for path in folder.iterdir()):
        return [f"{folder} holds files, but no Hudi table. Give the table an empty folder."]
    return []


def _next_batch(source: FilesSource, table: Table | None) -> Batch | None:
    if source.config.transform:
        check_query(source.config.transform)
    checkpoint = table.checkpoints().get(source.name) if table else None
    if source.name == INITIAL_LOAD and not source.files and checkpoint is None:
        raise ConfigError(no_match(source))
    return source.next_batch(checkpoint, table.read_side_file if table else no_side_file)


def _sample(batch: Batch, schema: pa.Schema) -> tuple[int, pa.Schema]:
    """How many rows were checked, and the schema that they need."""
    while True:
        count = 0
        try:
            with closing(batch.rows(schema)) as batches:
                while count < SAMPLE_ROWS and (rows := next(batches, None)) is not None:
                    count += rows.num_rows
        except OutgrownError as outgrown:
            schema = outgrown.schema
        else:
            return count, schema
