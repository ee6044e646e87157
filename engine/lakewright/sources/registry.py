"""From a source's settings to a Source."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError
from lakewright.sources.files.source import FilesSource
from lakewright.sources.source import Source


def open_source(table: TableConfig, config: SourceConfig) -> Source:
    """No I/O happens yet, and a client's library is imported only for a project that uses it."""
    if config.kafka:
        from lakewright.sources.kafka.source import KafkaSource

        return KafkaSource(table, config)
    if config.database:
        from lakewright.sources.database.source import DatabaseSource

        return DatabaseSource(table, config)
    return FilesSource(table, config)


def source_configs(table: TableConfig) -> dict[str, SourceConfig]:
    """The initial load first."""
    return {source.name: source for source in (table.initial_load, *table.sources.values()) if source}


@contextmanager
def all_sources(table: TableConfig, opened: Source | None = None) -> Iterator[list[Source]]:
    """One that is `opened` already is used as it is, and stays open."""
    with ExitStack() as stack:
        yield [
            opened if opened and opened.name == name else stack.enter_context(closing(open_source(table, config)))
            for name, config in source_configs(table).items()
        ]


@contextmanager
def error_context(table: TableConfig, source: str) -> Iterator[None]:
    """Name the table and the source in an error of input."""
    try:
        yield
    except (ConfigError, DataError) as error:
        part = "initial load" if source == INITIAL_LOAD else f"source {source!r}"
        where = f"Table {table.name!r}, {part}: "
        raise (error.prefixed(where) if isinstance(error, DataError) else type(error)(f"{where}{error}")) from error
