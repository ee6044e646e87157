"""Hudi has had several encodings of keys and partition paths. A table's is the one that fits every stored row."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.adoption import hudi
from lakewright.config.conventions import Conventions, TimeFolders
from lakewright.config.table import TableContract
from lakewright.errors import ConfigError, DataError
from lakewright.format.dialects import DIALECTS
from lakewright.format.merge_settings import names_in
from lakewright.schema.keys import format_keys
from lakewright.schema.partitions import path_column

# An encoding gives values to some fields of `Conventions`.
Encoding = dict[str, Any]
_Encoder = Callable[[pa.Table, Encoding], pa.ChunkedArray]

_HIVE_STYLE = "hoodie.datasource.write.hive_style_partitioning"
_URL_ENCODED = "hoodie.datasource.write.partitionpath.urlencode"
_BARE_KEYS = "hoodie.write.complex.keygen.new.encoding"
_TIMES_AS_TEXT = "hoodie.datasource.write.keygenerator.consistent.logical.timestamp.enabled"
_TICKS_NS = {"NANOSECONDS": 1, "MICROSECONDS": 10**3, "MILLISECONDS": 10**6, "SECONDS": 10**9}
_TICKS_NS |= {"MINUTES": 60 * 10**9, "HOURS": 3600 * 10**9, "DAYS": 86400 * 10**9}
_UNITS = {"UNIX_TIMESTAMP": "SECONDS", "EPOCHMILLISECONDS": "MILLISECONDS", "EPOCHMICROSECONDS": "MICROSECONDS"}


class Inference:
    """This narrows the `candidates`, likeliest first, to those that fit every row, or else sets `mismatch`."""

    def __init__(self, candidates: list[Encoding], known: Encoding, encode: _Encoder, noun: str) -> None:
        """What an earlier adoption learnt is `known`, and comes first even if the table is empty now."""
        self.candidates = sorted(candidates, key=lambda each: any(known.get(n, each[n]) != each[n] for n in each))
        self._encode, self._noun, self.mismatch = encode, noun, ""
        self._example: str | None = None

    def fits_any(self, rows: pa.Table, stored: pa.ChunkedArray) -> bool:
        with suppress(DataError):
            return bool(pc.any(pc.equal(self._encode(rows, self.candidates[0]), stored)).as_py())
        return False

    def observe(self, rows: pa.Table, stored: pa.ChunkedArray) -> None:
        if self.mismatch or not rows.num_rows:
            return
        self._example = self._example or stored[0].as_py()
        mismatches = [self._first_mismatch(rows, stored, each) for each in self.candidates]
        if all(mismatches):
            self.mismatch = max(filter(None, mismatches), key=lambda mismatch: mismatch[0])[1]
        else:
            self.candidates = [each for each, mismatch in zip(self.candidates, mismatches, strict=True) if not mismatch]

    def _first_mismatch(self, rows: pa.Table, stored: pa.ChunkedArray, encoding: Encoding) -> tuple[int, str] | None:
        """Return how many rows fit before the first that does not, and what is wrong with that one."""
        try:
            encoded = self._encode(rows, encoding)
        except DataError as error:
            return -1, f"we cannot spell its {self._noun}s: {str(error).partition('. ')[0]}"
        if (row := pc.index(pc.equal(encoded, stored).fill_null(False), False).as_py()) < 0:
            return None
        found, expected = stored[row].as_py(), encoded[row].as_py()
        if found != self._example:
            return row, (
                f"its {self._noun}s are spelt in more than one way: beside {self._example!r:.80} it has "
                f"{found!r:.80}, where {expected!r:.80} would match"
            )
        return row, f"it has the {self._noun} {found!r:.80} where that row's columns give {expected!r:.80}"


def key_encodings(contract: TableContract, schema: pa.Schema, options: hudi.Options, known: Encoding) -> Inference:
    names: list[bool | None] = [None]
    if len(contract.key) == 1:
        # Hudi named the key column up to 0.14.0, then did not, and does again from 1.1 unless told otherwise.
        by_default = DIALECTS[contract.version].complex_generator_names_single_key
        names_it = by_default or options.get(_BARE_KEYS, "").lower() == "false"
        likely = "COMPLEX" in _generator(options, contract) and names_it
        names = [likely, not likely]
    times = _time_encodings(schema, contract.key, options) or ["number"]
    candidates = [{"names_single_key": name, "key_times": time} for name, time in product(names, times)]

    def encode(rows: pa.Table, encoding: Encoding) -> pa.ChunkedArray:
        return format_keys(rows, contract.key, encoding["names_single_key"] is not False, encoding["key_times"])

    return Inference(candidates, known, encode, "key")


def path_encodings(contract: TableContract, schema: pa.Schema, options: hudi.Options, known: Encoding) -> Inference:
    def stated_or_either(name: str) -> list[bool]:
        return [hudi.is_on(options, name)] if name in options else [False, True]

    columns = contract.partition_columns
    rules = product(*(_time_folders(schema.field(name), options, contract) for name in columns))
    times = _time_encodings(schema, columns, options) or ["padded"]
    combinations = product(rules, stated_or_either(_HIVE_STYLE), stated_or_either(_URL_ENCODED), times)
    candidates = [
        {
            "hive_style": hive_style,
            "escaped": escaped,
            "escapes_null_name": False,
            "slashed_dates": hudi.is_on(options, "hoodie.datasource.write.slash.separated.date.partitioning"),
            "folder_times": time,
            "time_folders": {name: rule for name, rule in zip(columns, own, strict=True) if rule},
        }
        for own, hive_style, escaped, time in combinations
    ]

    def encode(rows: pa.Table, encoding: Encoding) -> pa.ChunkedArray:
        return path_column(rows, contract.partition_by, Conventions(**encoding))

    return Inference(candidates, known, encode, "folder")


def _generator(options: hudi.Options, contract: TableContract) -> str:
    inferred = "COMPLEX" if len(contract.partition_by) > 1 else "SIMPLE"
    return (options.get(hudi.KEY_GENERATOR_TYPE) or options.get(hudi.KEY_GENERATOR, inferred)).upper()


def _time_encodings(schema: pa.Schema, columns: Sequence[str], options: hudi.Options) -> list[str]:
    if not any(types.is_timestamp(schema.field(name).type) for name in columns):
        return []
    return ["java", "number"] if hudi.is_on(options, _TIMES_AS_TEXT) else ["number", "java"]


def _time_folders(field: pa.Field, options: hudi.Options, contract: TableContract) -> list[TimeFolders | None]:
    """List the rules by which this column may name a folder, where None stands for the value itself.

    Version 6 does not say which columns of the custom key generator are times.
    """
    generator = _generator(options, contract)
    kinds = dict(entry.partition(":")[::2] for entry in names_in(options, hudi.PARTITION_FIELDS))
    kind = kinds.get(field.name, "").upper() or generator
    if "TIMESTAMP" in kind:
        return list(_timestamp_rules(field, options)) or [TimeFolders(pattern="")]
    return [None, *_timestamp_rules(field, options)] if "CUSTOM" in kind else [None]


def _timestamp_rules(field: pa.Field, options: hudi.Options) -> Iterator[TimeFolders]:
    def setting(name: str) -> str:
        return options.get(hudi.TIME_BASED + name, "")

    if not (pattern := setting("output.dateformat")):
        return
    input_zone, zone = (setting("timezone") or setting(f"{side}.timezone") for side in ("input", "output"))
    kind = setting("timestamp.type").upper()
    # An update by Spark SQL turns a column of numbers into text.
    if types.is_string(field.type) and kind not in (*_UNITS, "SCALAR"):
        try:
            inputs = re.split(setting("input.dateformat.list.delimiter.regex") or ",", setting("input.dateformat"))
        except re.error as error:
            raise ConfigError(f"{hudi.TIME_BASED}input.dateformat.list.delimiter.regex: {error}. Correct it.") from None
        patterns = tuple(each.strip() for each in inputs if each.strip())
        yield TimeFolders(pattern=pattern, input_patterns=patterns, input_zone=input_zone, zone=zone)
        return
    stated = (setting("timestamp.scalar.time.unit") or "SECONDS").upper() if kind == "SCALAR" else _UNITS.get(kind)
    units = [stated] if stated in _TICKS_NS else ["SECONDS", "MILLISECONDS", "MICROSECONDS"]
    if types.is_temporal(field.type):  # by some of Spark's ways of writing, the type decides
        own = "DAYS" if types.is_date(field.type) else "MILLISECONDS" if field.type.unit == "ms" else "MICROSECONDS"
        units = [own, *units]
    for unit in dict.fromkeys(units):
        yield TimeFolders(pattern=pattern, tick_ns=_TICKS_NS[unit], zone=zone)
