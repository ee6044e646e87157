"""A source's settings: where its rows come from, how to read them, and how many to take in one commit."""

import codecs
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PositiveInt, SecretStr, model_validator

from lakewright.config.column_types import ColumnType
from lakewright.config.kafka import UNAVAILABLE_VALUE, KafkaSettings, Truncates
from lakewright.config.location import GivenOptions, StorageOptions, checked_location, is_url
from lakewright.config.table import Settings
from lakewright.config.values import Duration, one_or_many

Format = Literal["parquet", "csv", "json", "avro", "debezium", "dms"]

# Where a change stands in its database's log. It orders a table that has a change stream and no `ordering`.
POSITION = "_lakewright_position"
LOAD_POSITION = 0  # of loads and first snapshots; every change is higher

_TRANSPORTS = ("files", "kafka", "database")
_ONLY_WITH = {
    "max_batch_files": "files",
    "storage_options": "files",
    "max_batch_rows": "kafka",
    "max_batch_time": "kafka",
}


def _pattern(path: str) -> str:
    if is_url(path):
        bucket, _, key = path.partition("://")[2].partition("/")
        checked_location(f"s3://{bucket}")
        return f"s3://{bucket}/{key}"
    path = path.removeprefix("file://")
    if "://" in path:
        raise ValueError("source files lie on a local disk, or at an s3:// or s3a:// URL")
    if not path.strip() or "\0" in path:
        raise ValueError("not a path")
    return path


def _distinct_in_any_case(columns: dict[str, object]) -> dict[str, object]:
    if len({name.lower() for name in columns}) < len(columns):
        raise ValueError("two column names differ only in letter case; keep one")
    return columns


def _format(name: object) -> object:
    return "json" if name in ("jsonl", "ndjson") else name


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("not a text encoding; use a name such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name


def _time_format(text: str) -> str:
    if "%" not in text and text not in ("epoch_s", "epoch_ms", "epoch_us", "epoch_ns"):
        raise ValueError("give a strptime format such as '%d/%m/%Y %H:%M', or epoch_s, epoch_ms, epoch_us or epoch_ns")
    return text


Pattern = Annotated[str, AfterValidator(_pattern)]
DeclaredColumns = Annotated[dict[str, ColumnType], AfterValidator(_distinct_in_any_case)]


class DatabaseSettings(Settings):
    """One table, or view, of a database that SQLAlchemy can reach."""

    url: SecretStr
    table: Annotated[str, Field(min_length=1)]
    schema_name: Annotated[str | None, Field(alias="schema", min_length=1)] = None
    chunk_rows: PositiveInt = 1_000_000


class SourceSettings(Settings):
    """What a project file says of a source, or of an initial load."""

    files: Annotated[tuple[Pattern, ...], BeforeValidator(one_or_many), Field(min_length=1)] = ()
    kafka: KafkaSettings | None = None
    database: DatabaseSettings | None = None
    storage_options: GivenOptions | None = Field(None, repr=False)
    format: Annotated[Format | None, BeforeValidator(_format)] = None
    transform: Annotated[str, Field(min_length=1)] | None = None
    columns: DeclaredColumns = Field(default_factory=dict)
    time_formats: dict[str, Annotated[str, AfterValidator(_time_format)]] = Field(default_factory=dict)
    null_values: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] = ()
    decimal_separator: Literal[".", ","] = "."
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    max_batch_size: Annotated[ByteSize, Field(gt=0)] | None = None
    max_batch_files: PositiveInt | None = None
    max_batch_rows: PositiveInt | None = None
    max_batch_time: Duration | None = None
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    truncates: Truncates | None = None
    unavailable_value: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if sum(bool(getattr(self, name)) for name in _TRANSPORTS) != 1:
            raise ValueError("give exactly one of `files`, `kafka` and `database`")
        if self.format and self.database:
            raise ValueError("with `database`, `format` is left out")
        for name, transport in _ONLY_WITH.items():
            if getattr(self, name) and transport != self.transport:
                raise ValueError(f"`{name}` applies only to `{transport}`; leave it out")
        if (self.truncates or self.unavailable_value) and self.format != "debezium":
            raise ValueError("`truncates` and `unavailable_value` apply only to `format: debezium`; leave them out")
        return self

    @property
    def transport(self) -> str:
        return next(name for name in _TRANSPORTS if getattr(self, name))

    @property
    def applies_truncates(self) -> bool:
        return (self.truncates or (self.kafka and self.kafka.truncates)) != "ignore"

    @property
    def placeholder(self) -> str:
        """The text that Debezium sends for a value that an update did not change."""
        return self.unavailable_value or (self.kafka.unavailable_value if self.kafka else UNAVAILABLE_VALUE)

    @property
    def is_change_stream(self) -> bool:
        """Whether its rows bring their own position, and say whether they are deletes."""
        return self.format in ("debezium", "dms")


class SourceConfig(SourceSettings):
    """A source of a loaded project. `files` are glob patterns, and relative ones start at `folder`."""

    name: str
    folder: Path
    s3_options: StorageOptions  # its own, over its table's
