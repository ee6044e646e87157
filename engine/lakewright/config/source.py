"""A source's settings: which files, how to read them, and how many to take in one commit."""

import codecs
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, PositiveInt

from lakewright.config.column_types import ColumnType
from lakewright.config.table import Settings
from lakewright.config.values import one_or_many

FileFormat = Literal["parquet", "csv", "json"]


def _local_path(path: str) -> str:
    path = path.removeprefix("file://")
    if "://" in path:
        raise ValueError("source files must be on a local disk; copy them there, as only tables may be on S3")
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


LocalPath = Annotated[str, AfterValidator(_local_path)]
DeclaredColumns = Annotated[dict[str, ColumnType], AfterValidator(_distinct_in_any_case)]


class SourceSettings(Settings):
    """What a project file says of a source, or of an initial load."""

    files: Annotated[tuple[LocalPath, ...], BeforeValidator(one_or_many), Field(min_length=1)]
    format: Annotated[FileFormat | None, BeforeValidator(_format)] = None
    transform: Annotated[str, Field(min_length=1)] | None = None
    columns: DeclaredColumns = Field(default_factory=dict)
    time_formats: dict[str, Annotated[str, AfterValidator(_time_format)]] = Field(default_factory=dict)
    null_values: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] = ()
    decimal_separator: Literal[".", ","] = "."
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    max_batch_size: Annotated[ByteSize, Field(gt=0)] | None = None
    max_batch_files: PositiveInt | None = None


class SourceConfig(SourceSettings):
    """A source of a loaded project. `files` are glob patterns, and relative ones start at `folder`."""

    name: str
    folder: Path
