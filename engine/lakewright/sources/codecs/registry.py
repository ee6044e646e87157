"""Registers every format that a source can read, with how it is read from a file and from messages."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, DataError
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs import dms
from lakewright.sources.codecs.avro.reader import AvroReader, open_avro
from lakewright.sources.codecs.compression import compression_of, format_suffix, unpacked
from lakewright.sources.codecs.csv import CsvDecoder, open_csv
from lakewright.sources.codecs.debezium.changes import DebeziumDecoder
from lakewright.sources.codecs.json import decode_json, open_json
from lakewright.sources.codecs.messages import MessageDecoder
from lakewright.sources.codecs.orc import open_orc
from lakewright.sources.codecs.parquet import decode_parquet, open_parquet
from lakewright.sources.codecs.signatures import check_signature
from lakewright.sources.rows import ColumnRoles, Known, Rows

FileReader = Callable[[Path, SourceConfig, Known, Workspace], AbstractContextManager[Rows]]


@dataclass(frozen=True, slots=True)
class Codec:
    """This describes one format. Its files may need a `file_source` of their own: see `SOURCES`.

    If it has neither that nor `open_file`, its files are read as messages, one for each line.
    """

    suffixes: tuple[str, ...]
    open_file: FileReader | None
    message_decoder: Callable[[SourceConfig, ColumnRoles], MessageDecoder]
    is_text: bool = False  # its files have an encoding, and may grow
    file_source: str | None = None


def _avro_reader(config: SourceConfig) -> AvroReader | None:
    if not (config.kafka and config.kafka.schema_registry):
        return None
    if config.kafka.schema_registry == "glue":
        from lakewright.sources.codecs.avro.glue import GlueRegistry  # botocore is slow to import

        return AvroReader(GlueRegistry(config.kafka).schemas)
    from lakewright.sources.codecs.avro.registry import Registry  # needs the `kafka` extra

    timeout = config.kafka.timeout.total_seconds()
    return AvroReader(Registry(config.kafka.schema_registry, config.folder, timeout, config.kafka.topic).schemas)


def _avro_decoder(config: SourceConfig, _: ColumnRoles) -> MessageDecoder:
    if (reader := _avro_reader(config)) is None:
        raise ConfigError("Avro messages only name their schemas. Give `kafka` a `schema_registry`.")
    return reader.decode


def _parquet_decoder(config: SourceConfig, _: ColumnRoles) -> MessageDecoder:
    return partial(decode_parquet, query=config.transform or "")


def _no_decoder(config: SourceConfig, _: ColumnRoles) -> MessageDecoder:
    raise ConfigError(f"`format: {config.format}` applies only to `files`.")


CODECS = {
    "parquet": Codec((".parquet", ".pq"), open_parquet, _parquet_decoder),
    "orc": Codec((".orc",), open_orc, _no_decoder),
    "csv": Codec((".csv", ".tsv", ".psv"), open_csv, CsvDecoder, is_text=True),
    "json": Codec((".json", ".jsonl", ".ndjson"), open_json, lambda *_: decode_json, is_text=True),
    "avro": Codec((".avro",), open_avro, _avro_decoder),
    "debezium": Codec((), None, lambda config, roles: DebeziumDecoder(config, roles, _avro_reader(config))),
    "dms": Codec((), None, lambda *_: dms.decode_dms, file_source="dms"),
}


def message_decoder(config: SourceConfig, roles: ColumnRoles) -> MessageDecoder:
    return CODECS[config.format or "json"].message_decoder(config, roles)


def file_source(config: SourceConfig) -> str:
    """Name the kind of source that reads the files."""
    codec = CODECS.get(config.format or "")
    return (codec.file_source or ("files" if codec.open_file else "archive")) if codec else "files"


def file_codec(name: str, config: SourceConfig) -> Codec | None:
    """A format with a source of its own is written in other formats, so the name of its file tells which."""
    if config.format and not CODECS[config.format].file_source:
        return CODECS[config.format]
    return next((codec for codec in CODECS.values() if format_suffix(name) in codec.suffixes), None)


def is_text_file(name: str, config: SourceConfig) -> bool:
    codec = file_codec(name, config)
    return codec is not None and (codec.is_text or codec.open_file is None)


def can_hide_a_cut(name: str, config: SourceConfig) -> bool:
    """Plain CSV that stops inside a value is still valid. No other format is."""
    return file_codec(name, config) is CODECS["csv"] and not compression_of(name)


def open_file(
    path: Path, codec: Codec | None, config: SourceConfig, known: Known, workspace: Workspace, after_bytes: int = 0
) -> AbstractContextManager[Rows]:
    """Open a file's rows. Those within the first `after_bytes` of a text file are skipped."""
    check_signature(path, codec.suffixes if codec else ())
    if codec is None or codec.open_file is None:
        remedy = "Set `format` to csv, json, parquet, orc or avro, or narrow `files`."
        raise DataError(f"its name does not tell its format. {remedy}")
    read = partial(_open_text, codec.open_file, after_bytes) if codec.is_text else codec.open_file
    return read(path, config, known, workspace)


@contextmanager
def _open_text(
    read: FileReader, after_bytes: int, path: Path, config: SourceConfig, known: Known, workspace: Workspace
) -> Iterator[Rows]:
    rows_taken = bytes_taken = rejected = 0
    unpack = partial(unpacked, path, config.encoding, workspace)
    if after_bytes:
        with unpack(after_bytes) as old, read(old, config, known, workspace) as rows:
            rows_taken, bytes_taken = sum(batch.num_rows for batch in rows.batches()), old.stat().st_size
            rejected = len(rows.unreadable())
    with unpack() as text, read(text, config, known, workspace) as rows:
        cut = bool(rows_taken) and _cuts_a_line(text, bytes_taken)
        yield replace(rows, skip=rows_taken - cut, repeats_a_row=cut, unreadable=lambda: rows.unreadable()[rejected:])


def _cuts_a_line(path: Path, offset: int) -> bool:
    with path.open("rb") as stream:
        stream.seek(offset - 1)
        return set(stream.read(2)).isdisjoint(b"\r\n")
