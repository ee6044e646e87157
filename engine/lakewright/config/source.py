"""A source's settings say where its rows come from, how to read them, and how many to take in one commit."""

import codecs
import string
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PositiveInt, SecretStr, model_validator

from lakewright.config.column_types import ColumnType
from lakewright.config.kafka import UNAVAILABLE_VALUE, KafkaSettings, Truncates
from lakewright.config.location import GivenOptions, StorageOptions, checked_location, is_url
from lakewright.config.table import Settings
from lakewright.config.values import Duration, OneOrMany, OneOrMore, Text, TimeZone, require

Format = Literal["parquet", "csv", "json", "avro", "orc", "debezium", "dms"]

# Where a change stands in its database's log. It orders a table that has a change stream and no `ordering`.
POSITION = "_lakewright_position"
LOAD_POSITION = 0  # of loads and first snapshots; every change is higher

_TRANSPORTS = ("files", "kafka", "database")
_ONLY_WITH = {"files": ("max_batch_files", "storage_options"), "kafka": ("max_batch_rows", "max_batch_time")}
_OF_DEBEZIUM = ("truncates", "unavailable_value", "binary_encoding", "trust_key")
_OF_DMS_FILES = ("truncates", "unavailable_value")
_EPOCHS = ("epoch_s", "epoch_ms", "epoch_us", "epoch_ns")
_NOT_A_TIME_FORMAT = "give a strptime format such as '%d/%m/%Y %H:%M', or epoch_s, epoch_ms, epoch_us or epoch_ns"
_NOT_A_MARK = 'give one ASCII punctuation mark, or "" for none'
_SAME_NAME = "two column names differ only in letter case; keep one"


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


def _format(name: object) -> object:
    return "json" if name in ("jsonl", "ndjson") else name


def _is_mark(text: str) -> bool:
    return len(text) <= 1 and text in string.punctuation


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("not a text encoding; use a name such as utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name


TimeFormat = Annotated[str, require(lambda text: "%" in text or text in _EPOCHS, _NOT_A_TIME_FORMAT)]
DeclaredColumns = Annotated[
    dict[str, ColumnType], require(lambda names: len(set(map(str.lower, names))) == len(names), _SAME_NAME)
]


class DatabaseSettings(Settings):
    """This names a table or view of a database that SQLAlchemy can reach."""

    url: SecretStr
    table: Text
    schema_name: Annotated[str | None, Field(alias="schema", min_length=1)] = None
    chunk_rows: PositiveInt = 1_000_000


class DmsSettings(Settings):
    """These settings repeat what a DMS task's files do not tell. A source stops and asks where it needs one."""

    table: Text | None = None
    timezone: TimeZone | None = None
    include_op_for_full_load: bool | None = None


class SourceSettings(Settings):
    """These settings describe a source, or an initial load."""

    files: OneOrMore[Annotated[str, AfterValidator(_pattern)]] = ()
    kafka: KafkaSettings | None = None
    database: DatabaseSettings | None = None
    storage_options: GivenOptions | None = Field(None, repr=False)
    format: Annotated[Format, BeforeValidator(_format, Literal[Format, "jsonl", "ndjson"])] | None = None
    transform: Text | None = None
    filtered_rows: Literal["delete", "ignore"] | None = None
    columns: DeclaredColumns = Field(default_factory=dict)
    time_formats: dict[str, TimeFormat] = Field(default_factory=dict)
    null_values: OneOrMany[str] = ()
    decimal_separator: Literal[".", ","] | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    quote: Annotated[str, require(_is_mark, _NOT_A_MARK)] | None = None
    escape: Annotated[str, require(_is_mark, _NOT_A_MARK)] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    max_batch_size: Annotated[ByteSize, Field(gt=0)] | None = None
    max_batch_files: PositiveInt | None = None
    max_batch_rows: PositiveInt | None = None
    max_batch_time: Duration | None = None
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    truncates: Truncates | None = None
    unavailable_value: Text | None = None
    dms: DmsSettings = DmsSettings()
    binary_encoding: Literal["base64", "hex"] | None = None
    trust_key: bool = False
    tombstones: Literal["ignore"] | None = None

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if sum(bool(getattr(self, name)) for name in _TRANSPORTS) != 1:
            raise ValueError("give exactly one of `files`, `kafka` and `database`")
        if self.format and self.database:
            raise ValueError("with `database`, `format` is left out")
        for transport, names in _ONLY_WITH.items():
            if transport != self.transport and (stray := [name for name in names if getattr(self, name)]):
                raise ValueError(f"`{stray[0]}` applies only to `{transport}`; leave it out")
        has_dms_files = self.format == "dms" and bool(self.files)
        refused = [name for name in _OF_DEBEZIUM if not (has_dms_files and name in _OF_DMS_FILES)]
        if self.format != "debezium" and any(getattr(self, name) for name in refused):
            raise ValueError(f"`{'`, `'.join(refused)}` apply only to `format: debezium`; leave them out")
        if has_dms_files and self.truncates == "apply":
            raise ValueError("DMS's truncates look like expiry, so each is applied by hand; leave `truncates` out")
        if self.dms != DmsSettings() and not has_dms_files:
            raise ValueError("`dms` applies only to `files` with `format: dms`; leave it out")
        if self.tombstones and (self.is_change_stream or not self.kafka):
            raise ValueError("`tombstones` applies only to a topic of plain rows; leave it out")
        if self.delimiter in ("\r", "\n") or (self.delimiter and self.delimiter in (self.quote, self.escape)):
            raise ValueError("`delimiter` must differ from `quote` and `escape`, and cannot be a line end")
        return self

    @property
    def transport(self) -> str:
        return next(name for name in _TRANSPORTS if getattr(self, name))

    @property
    def applies_truncates(self) -> bool:
        return (self.truncates or (self.kafka and self.kafka.truncates)) != "ignore"

    @property
    def placeholder(self) -> str:
        """Debezium sends this text for a value that an update did not change."""
        return self.unavailable_value or (self.kafka.unavailable_value if self.kafka else UNAVAILABLE_VALUE)

    @property
    def is_change_stream(self) -> bool:
        """A change stream's rows bring their own position, and say whether they are deletes."""
        return self.format in ("debezium", "dms")


class SourceConfig(SourceSettings):
    """This is a source of a loaded project. `files` are glob patterns, and relative ones start at `folder`."""

    name: str
    folder: Path
    s3_options: StorageOptions  # its own, over its table's
