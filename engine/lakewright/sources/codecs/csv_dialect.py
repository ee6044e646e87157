"""A CSV file's dialect says how it quotes and escapes. Where the settings leave two readings, the file is refused."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from lakewright.config.source import SourceSettings
from lakewright.errors import DataError

# What follows the escape in the text exports of MySQL and PostgreSQL, and the character that it stands for.
SEQUENCES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"0": b"\0", b"b": b"\b", b"f": b"\f", b"v": b"\v", b"Z": b"\x1a"}
NULL = b"N"

ESCAPE_REMEDY = "If a backslash escapes the next character, as in Spark's and MySQL's files, set `escape: '\\'`"
QUOTE_REMEDY = "If quotes in this file are ordinary text, set the source's `quote: ''`"

_BLOCK_BYTES = 2**20
# A drive's letter gives a path away, even if its folders are called `temp` and `new`.
_WINDOWS_PATH = re.compile(rb":(?<=\b[A-Za-z]:)\\[^\t|,;\r\n]*")


@dataclass(frozen=True, slots=True)
class Dialect:
    """`quote` and `escape` are empty if the file has none."""

    delimiter: bytes
    quote: bytes = b'"'
    escape: bytes = b""
    escapes_outside_quotes: bool = True
    has_sequences: bool = False
    is_quote_assumed: bool = False  # files with this delimiter often have no quoting, and no setting says that it has
    line_end: bytes = b"\n"  # the header's
    null_words: tuple[bytes, ...] = ()  # these are null unless they are in quotes

    @classmethod
    def of(cls, config: SourceSettings, delimiter: str, line_end: str = "\n") -> "Dialect":
        """Return the dialect as far as the settings tell it."""
        quote, escape = (b'"' if config.quote is None else config.quote.encode()), (config.escape or "").encode()
        is_assumed = config.quote is None and delimiter not in ",;"
        return cls(
            delimiter.encode(),
            quote,
            escape if escape != quote else b"",  # a doubled quote is always one quote
            has_sequences=is_assumed or not quote,
            is_quote_assumed=is_assumed,
            line_end=line_end.encode(),
        )

    def with_null_words(self, config: SourceSettings, is_spaced: bool) -> "Dialect":
        """DMS writes a null as a bare word, unless its task has another spelling."""
        is_default = config.format == "dms" and not config.null_values
        return replace(self, null_words=(b"NULL", *[b" NULL"] * is_spaced)) if is_default else self

    @property
    def escapable(self) -> dict[bytes, bytes]:
        """Map what may follow the escape to what it stands for. The escape itself comes first."""
        marks = (self.escape, self.quote or b'"', self.delimiter, b"\n", b"\r")
        return {mark: mark for mark in marks} | (SEQUENCES if self.has_sequences else {})


@dataclass(frozen=True, slots=True)
class _Escapes:
    """This says how a file uses an escape character."""

    is_text: bool = False  # somewhere it escapes nothing, as in a Windows path
    has_nulls: bool = False
    has_others: bool = False


def find_dialect(path: Path, config: SourceSettings, delimiter: str, line_end: str) -> Dialect:
    dialect = Dialect.of(config, delimiter, line_end)
    if config.escape is not None and not (dialect.escape and dialect.quote):
        return dialect
    found = _survey(path, dialect.escape or b"\\", [dialect.delimiter, b"\n", b"\r", *SEQUENCES], dialect)
    if dialect.escape and dialect.has_sequences and not found.is_text:
        return dialect
    if dialect.escape:
        # Spark escapes only inside quotes, while MySQL and Python escape everywhere.
        dialect = replace(dialect, has_sequences=False)
        is_text = _survey(path, dialect.escape, [*dialect.escapable], dialect).is_text
        return replace(dialect, escapes_outside_quotes=not is_text)
    if found.has_others and (found.has_nulls or dialect.has_sequences):
        raise DataError(
            "every backslash in it could be an escape, as in the exports of MySQL and PostgreSQL. If so, set the "
            "source's `escape: '\\'` and, unless values are in quotes, `quote: ''`. If not, set `escape: ''`."
        )
    return replace(dialect, escape=b"\\") if found.has_nulls and dialect.has_sequences else dialect


def _survey(path: Path, escape: bytes, escapable: list[bytes], dialect: Dialect) -> _Escapes:
    mark, edge = re.escape(escape), rb"(?:\Z|[\r\n]|%b)" % re.escape(dialect.delimiter)
    null = re.compile(rb"%b%b(?=%b)" % (mark, NULL, edge))
    text = re.compile(rb"%b(?!%b)" % (mark, b"|".join(map(re.escape, escapable))))
    has_nulls = has_others = False
    with path.open("rb") as stream:
        for block in iter(lambda: stream.read(_BLOCK_BYTES) + stream.readline(16 * _BLOCK_BYTES), b""):
            if escape not in block:
                continue
            rest, nulls = null.subn(b"", single := block.replace(escape * 2, b"  "))
            if text.search(rest):
                return _Escapes(is_text=True)
            has_nulls = has_nulls or nulls > 0
            has_others = has_others or single != block or escape in _WINDOWS_PATH.sub(b"", rest)
    return _Escapes(False, has_nulls, has_others)
