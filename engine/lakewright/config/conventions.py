"""Conventions are what a contract leaves open and a table's first writer settled, such as how keys are encoded.

The defaults are those of a table that we create. An adopted table records its own, under these field names.
"""

from typing import Literal

from pydantic import BaseModel, Field

# A timestamp is written as its stored number, as `2026-03-01 10:00:00.0`, or as `2026-03-01 10:00:00.000000`.
TimeSpelling = Literal["number", "java", "padded"]


class TimeFolders(BaseModel, frozen=True):
    """These are the settings of Hudi's timestamp key generator. Patterns are Joda-Time's."""

    pattern: str
    input_patterns: tuple[str, ...] = ()  # for text
    tick_ns: int = 0  # for numbers, dates and timestamps: the nanoseconds that one stands for
    input_zone: str = ""
    zone: str = ""


class Conventions(BaseModel, frozen=True):
    names_single_key: bool | None = None  # `id:7` or `7`; None is what Hudi does for the table's version
    key_times: TimeSpelling = "number"
    hive_style: bool = True
    escaped: bool = True
    escapes_null_name: bool = True  # Hudi itself takes the name of the null partition for a null
    slashed_dates: bool = False
    folder_times: TimeSpelling = "padded"
    time_folders: dict[str, TimeFolders] = Field(default_factory=dict)
    dropped_columns: tuple[str, ...] = ()  # in the path alone
    bucket_columns: tuple[str, ...] = ()  # by default, the whole key
    buckets_hash_name: bool = True  # whether the key `id:7` is hashed whole
    delete_when: tuple[str, str] | None = None  # a row deletes its key if this column has this text
    batch_order: tuple[str, ...] = ()  # settles a key's rows within one batch, though the later commit always wins
    by_binlog: bool = False  # the ordering is MySQL's position as text, whose parts compare as numbers
