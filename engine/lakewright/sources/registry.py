"""A kind of source is a subclass of `Source`, named here under the setting that selects it."""

from pkgutil import resolve_name

from lakewright.config.source import SourceConfig
from lakewright.sources.codecs.registry import reads_lines
from lakewright.sources.source import Source, SourceContext

# Each is imported on first use, so a project needs only the client libraries of its own sources.
SOURCES = {
    "files": "lakewright.sources.files.source:FilesSource",
    "archive": "lakewright.sources.files.archive:ArchiveSource",
    "kafka": "lakewright.sources.kafka.source:KafkaSource",
    "database": "lakewright.sources.database.source:DatabaseSource",
}


def open_source(config: SourceConfig, context: SourceContext | None = None) -> Source:
    """Make the source that the settings describe. No I/O happens yet."""
    kind = "archive" if config.files and reads_lines(config) else config.transport
    source: Source = resolve_name(SOURCES[kind])(config, context or SourceContext())
    return source
