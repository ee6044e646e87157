"""This reads CSV as columns of text, from a file or from messages of any number of rows."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask
from lakewright.execution.sql import BATCH_ROWS, Workspace
from lakewright.schema.names import check_distinct, fold
from lakewright.sources.codecs.csv_blocks import Block, read_blocks
from lakewright.sources.codecs.csv_dialect import ESCAPE_REMEDY, QUOTE_REMEDY, Dialect, find_dialect
from lakewright.sources.codecs.csv_layout import Header, find_header, split_fields
from lakewright.sources.codecs.messages import Decoded, DecodedMessages, DecodeError, Messages, Problems, bisect
from lakewright.sources.rows import NOTE_PREFIX, ColumnRoles, Known, RawRows, Rejected, Rows

_MAX_REJECTS = 10_000
_TOO_FEW = "has fewer fields than the header. If it is still being written, run again when it is done"
_TOO_MANY = "has more fields than the header. Put quotes around a value that holds the separator"
_BLANKS = " \t\ufeff"  # each of several files that were joined may begin with a byte-order mark
_INDEX = f"{NOTE_PREFIX}message"


@contextmanager
def open_csv(path: Path, config: SourceConfig, known: Known, workspace: Workspace) -> Iterator[Rows]:
    header = find_header(path, config, known)
    if header is None:
        yield Rows(pa.schema([]), lambda: iter(()), is_text=True)
    else:
        yield rows_below(header, path, config)


def rows_below(header: Header, path: Path, config: SourceConfig) -> Rows:
    dialect = find_dialect(path, config, header.delimiter, header.line_end)
    dialect = dialect.with_null_words(config, header.has_space_after_delimiter)
    return _CsvBody(header, dialect, lambda: path.open("rb")).rows()


class _CsvBody:
    """This reads the lines below the header. It passes over empty rows and repeats of the header."""

    def __init__(self, header: Header, dialect: Dialect, open_stream: Callable[[], BinaryIO]) -> None:
        self._header, self._dialect, self._open_stream = header, dialect, open_stream
        self._width = len(header.fields)
        self._unreadable: list[Rejected] = []

    def rows(self) -> Rows:
        header = self._header
        names = self._columns_in_use()
        schema = pa.schema([(name, pa.string()) for name in names.values()])

        def column(batch: pa.RecordBatch, number: int) -> pa.Array:
            if not (number and header.has_space_after_delimiter):
                return batch[number]
            trimmed = pc.ascii_ltrim(batch[number], " ")
            return pc.if_else(pc.equal(trimmed, ""), None, trimmed)

        def batches() -> Iterator[pa.RecordBatch]:
            for batch, _ in self._parsed():
                whole = pa.record_batch([column(batch, number) for number in names], schema=schema)
                yield from (whole.slice(start, BATCH_ROWS) for start in range(0, len(whole), BATCH_ROWS))

        raw = RawRows(lambda: (pa.array(spell(), pa.binary()) for _, spell in self._parsed()))
        return Rows(schema, batches, True, raw=raw.at, unreadable=lambda: self._unreadable, delimiter=header.delimiter)

    def _columns_in_use(self) -> dict[int, str]:
        """Spreadsheets save columns with neither a name nor a value, and those are left out."""
        unused = {number for number, name in enumerate(self._header.names) if not name}
        for batch, _ in self._parsed() if unused else ():
            if not (unused := {number for number in unused if not pc.max(pc.binary_length(batch[number])).as_py()}):
                break
        names = {number: name for number, name in enumerate(self._header.names) if number not in unused}
        names = {number: name or f"column_{number + 1}" for number, name in names.items()}
        check_distinct(names.values())
        return names

    def _blocks(self) -> Iterator[Block]:
        with self._open_stream() as stream:
            stream.seek(self._header.size + 3 * (stream.read(3) == "\ufeff".encode()))
            yield from read_blocks(stream, self._dialect, len(self._header.top) + 1)

    def _parsed(self) -> Iterator[tuple[pa.RecordBatch, Callable[[], list[bytes]]]]:
        """Yield each block's rows, and a function that gives them as the file spells them."""
        unreadable, doubtful_lines, sure_rows = list[Rejected](), list[int](), 0
        for block in self._blocks():
            if self._dialect.is_quote_assumed and self._width > 1:
                rows, are_doubtful = block.rows_of_many_lines(self._width)
                doubtful_lines += block.lines_of(rows[are_doubtful]).tolist() if are_doubtful.any() else []
                sure_rows += int((~are_doubtful).sum())
            if (batch := block.parse(self._width)) is None:
                self._reject_ragged_rows(block, unreadable)
                batch = block.parse(self._width, np.flatnonzero(self._fits(block)))
                assert batch is not None
            is_row = self._are_rows(batch, block)
            yield batch if is_row.all() else batch.filter(is_row), partial(self._raw, block, is_row)
        # A writer that quotes leaves some line breaks that cannot be the ends of rows.
        if len(doubtful_lines) > sure_rows:
            raise DataError(
                f"line {doubtful_lines[0]} opens a quote that takes in the next lines, though each looks like a row. "
                f"{QUOTE_REMEDY}. If they enclose values, set `quote: '\"'`."
            )
        self._unreadable = unreadable

    def _fits(self, block: Block) -> Mask:
        return np.asarray(block.widths == self._width)

    def _raw(self, block: Block, is_row: Mask) -> list[bytes]:
        return block.raw(np.flatnonzero(self._fits(block))[is_row])

    def _are_rows(self, batch: pa.RecordBatch, block: Block) -> Mask:
        """Tell which rows are neither empty nor a repeat of the header. The first column rules out nearly all."""
        names = self._header.names if self._width > 1 else [""]
        is_row, words = np.ones(len(batch), np.bool_), pa.array(["", *names, None], pa.string())
        suspects: Positions = np.arange(len(batch))
        for number, values in enumerate(batch.columns):
            values = pc.utf8_trim(values.take(suspects) if number else values, _BLANKS)
            if not len(suspects := suspects[as_mask(pc.is_in(values, words))]):
                return is_row
        fields = [pc.utf8_trim(values, _BLANKS).fill_null("") for values in batch.take(suspects).columns]
        is_header = reduce(np.logical_and, map(as_mask, map(pc.equal, fields, names)))
        is_empty = reduce(np.logical_and, (as_mask(pc.equal(values, "")) for values in fields))
        for index in np.flatnonzero(~is_header & ~is_empty).tolist():
            if sorted(values[index].as_py() for values in fields) == sorted(names):
                [line] = block.lines_of(np.flatnonzero(self._fits(block))[suspects[[index]]])
                raise DataError(f"line {line} repeats the header in another order. Split the file there.")
        is_row[suspects[is_header | is_empty]] = False
        return is_row

    def _reject_ragged_rows(self, block: Block, rejected: list[Rejected]) -> None:
        rows = np.flatnonzero(~self._fits(block) & (block.widths > 0))
        for row, line, raw in zip(rows.tolist(), block.lines_of(rows).tolist(), block.raw(rows), strict=True):
            if not raw.decode().strip(_BLANKS + self._header.delimiter):
                continue
            is_wide = block.widths[row] > self._width
            remedy = _TOO_MANY if is_wide else _TOO_FEW
            if b"\\" in raw and not self._dialect.escape:
                remedy += f". {ESCAPE_REMEDY}"
            if self._dialect.is_quote_assumed and self._dialect.quote in raw:
                remedy += f". {QUOTE_REMEDY}"
            if len(rejected) >= _MAX_REJECTS or block.is_unended(row):
                raise DataError(f"line {line} {remedy}.", values=f"{raw.decode()!r:.80}")
            rejected.append(Rejected(f"line {line}", raw, f"it {remedy}"))


class CsvDecoder:
    """This joins the messages that have one header into a file, so that they give the rows that a file would."""

    def __init__(self, config: SourceConfig, roles: ColumnRoles) -> None:
        self._delimiter, self._key, self._config = config.delimiter or ",", roles.key, config
        self._dialect = replace(Dialect.of(config, self._delimiter), is_quote_assumed=False)

    def __call__(self, messages: Messages) -> DecodedMessages:
        indexes, texts, problems = messages.texts()
        return DecodedMessages(
            partial(self._rows, dict(zip(indexes.tolist(), texts.to_pylist(), strict=True))), problems, True
        )

    def _rows(self, texts: dict[int, str], known: Known, problems: Problems) -> list[Decoded]:
        by_header: dict[str, dict[int, str]] = {}
        for index, text in texts.items():
            try:
                header, *lines = self._lines(text, known)
            except DataError as error:
                problems[index] = str(error).rstrip(".")
            else:
                by_header.setdefault(header, {})[index] = "".join(f"{line}{self._delimiter}{index}\n" for line in lines)
        return [
            (rows[_INDEX].cast(pa.int64()).to_numpy(), rows.drop_columns(_INDEX))
            for header, bodies in by_header.items()
            for _, rows in bisect(np.array(list(bodies)), partial(self._read, header, [*bodies.values()]), problems)
        ]

    def _lines(self, text: str, known: Known) -> list[str]:
        """Return the header and then the rows. A message that has no header has the source's `columns`, in order."""
        content, dialect = text.removeprefix("\ufeff").encode(), self._dialect
        if any(mark and mark in content for mark in (dialect.quote, dialect.escape)):
            block = Block(b"\n" + content, dialect, 1)
            lines = [line.decode() for line in block.raw(np.flatnonzero(np.diff(block.line_ends) > 1))]
        else:
            lines = [line.decode() for line in content.splitlines() if line]
        first = {fold(name) for line in lines[:1] for name in line.split(self._delimiter)}
        declared = list(self._config.columns)
        # One value can look like a column's name, as the country `ID` does. Two at once seldom do.
        if declared:
            return lines if first.issuperset(map(fold, declared[:2])) else [self._delimiter.join(declared), *lines]
        if first.isdisjoint([*known, *map(fold, self._key)]):
            raise DataError("it has no header. List its columns in order under the source's `columns`.")
        return lines

    def _read(self, top: str, bodies: list[str], run: slice) -> pa.Table:
        names = next(split_fields([top], self._delimiter, self._config))
        header = Header([*names, " " * names[-1].startswith(" ") + _INDEX], self._delimiter, 1, [f"{top}\n"])
        content = "".join([*header.top, *bodies[run]]).encode()
        try:
            rows = _CsvBody(header, self._dialect, partial(io.BytesIO, content)).rows()
            table = pa.Table.from_batches(rows.batches(), rows.schema)
        except DataError as error:
            raise DecodeError(str(error).rstrip(".")) from None
        if unreadable := rows.unreadable():
            raise DecodeError(unreadable[0].reason)
        return table
