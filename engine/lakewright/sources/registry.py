"""A kind of source is a subclass of `Source`, named here under the setting that selects it."""

from pkgutil import resolve_name

from lakewright.config.source import SourceConfig
from lakewright.sources.codecs.registry import file_source
from lakewright.sources.source import Source, SourceContext

# Each is imported on first use, so a project needs only the client libraries of its own sources.
SOURCES = {
    "files": "lakewright.sources.files.source:FilesSource",
    "archive": "lakewright.sources.files.archive:ArchiveSource",
    "dms": "lakewright.sources.files.dms:DmsSource",
    "kafka": "lakewright.sources.kafka.source:KafkaSource",
    "database": "lakewright.sources.database.source:DatabaseSource",
}


def open_source(config: SourceConfig, context: SourceContext | None = None) -> Source:
    """Make the source that the settings describe. No I/O happens yet."""
    kind = file_source(config) if config.files else config.transport
    source: Source = resolve_name(SOURCES[kind])(config, context or SourceContext())
    return source
