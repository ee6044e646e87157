"""This module cuts CSV into blocks of whole rows, and has Arrow parse each.

Arrow forgives any misplaced quote, and its own buffers' edges are of no use for naming a line. So the quotes are found
here, with NumPy. Whatever Arrow must not interpret is first masked by bytes that UTF-8 never uses.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, offsets_and_bytes
from lakewright.sources.codecs.csv_dialect import ESCAPE_REMEDY, NULL, QUOTE_REMEDY, Dialect

BLOCK_BYTES = 8 * 2**20
MAX_LINE_BYTES = 16 * 2**20
NOT_UTF8 = "is not UTF-8. Set the source's `encoding`, such as cp1252 or utf-16"

_LF, _CR, _SPACE = b"\n\r "
# A mask is as long as what it hides, so that a place in the masked text is the same place in the file.
_PADDING, _NULL, _STAND_INS = b"\xff", b"\xfe", b"\xf5\xf6\xf7\xf8\xf9"
_SEPARATOR = b"\x1f"  # takes the place of a delimiter that is not ASCII

_Bytes = NDArray[np.uint8]


def read_blocks(stream: BinaryIO, dialect: Dialect, first_line: int) -> Iterator["Block"]:
    """Yield the rest of the stream. Raise DataError for a fault that leaves the ends of the rows in doubt."""
    rest, line, is_last = b"\n", first_line, False
    while not is_last:
        more = stream.read(size := max(BLOCK_BYTES, len(rest)))
        data, is_last = rest + more, len(more) < size
        # A carriage return at the very end may be half of a line end.
        end = len(data) if is_last else max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        block = Block(data[:end], dialect, line, is_last)
        if len(data) > MAX_LINE_BYTES:
            lengths = np.diff(np.append(block.line_ends[:-1], len(data)))
            if lengths.max() > MAX_LINE_BYTES + 2:
                start = int(lengths[: lengths.argmax()].sum()) + 1
                remedy = f"is longer than {MAX_LINE_BYTES // 2**20} MiB, or has a quote that is not closed"
                raise DataError(f"line {block.line_at(start)} {remedy}. {QUOTE_REMEDY}.")
        if block.size > 1:
            yield block
        if not is_last:
            rest, line = b"\n" + data[block.size :], block.line_at(block.size)


class Block:
    """A block holds the whole rows at the start of `data`, which begins with a line feed that ends no row."""

    def __init__(self, data: bytes, dialect: Dialect, first_line: int, is_last: bool = True) -> None:
        self._data, self._dialect, self._first_line = data, dialect, first_line
        self._delimiter = dialect.delimiter if dialect.delimiter.isascii() else _SEPARATOR
        specials = (self._delimiter, dialect.quote or b'"', dialect.escape or b"\\", b"\n", b"\r")
        self._stand_ins = {special: bytes([code]) for special, code in zip(specials, _STAND_INS, strict=True)}
        self._check_encoding()
        masked = self._masked()
        self._text, self._is_masked = np.frombuffer(masked, np.uint8), masked is not data
        # A place lies inside quotes if an odd number of these come before it.
        self._quotes = self._find_quotes() if dialect.quote and dialect.quote in masked else np.empty(0, np.int64)
        if self._is_masked and not dialect.escapes_outside_quotes:
            self._unmask_outside_quotes()
        self.size = len(data)
        if len(self._quotes) % 2 or not (is_last or masked[-1] in b"\r\n"):
            self.size = int(self._unquoted(self._is_line_end(self._text))[-1]) + 1
            if is_last:
                raise self._bad_quote(self.size)
        self._text = self._text[: self.size]

    def parse(self, width: int, rows: Positions | None = None, padding: bool = False) -> pa.RecordBatch | None:
        """Parse all but the empty lines, or only `rows`. Return None if one of them has not `width` fields."""
        text = self._text if rows is None else self._joined(rows, width if padding else 0)
        if self._is_masked:
            text = np.frombuffer(text.tobytes().replace(_PADDING, b""), np.uint8)
        names, dialect = list(map(str, range(width))), self._dialect
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(text)),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter.decode(), quote_char=dialect.quote.decode() or False
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[b"", _NULL, *dialect.null_words],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns)
        return pa.record_batch(list(map(self._unmasked, columns) if self._is_masked else columns), names)

    @cached_property
    def line_ends(self) -> Positions:
        """Row N lies between the line ends N and N + 1. A CR LF has an empty row in it."""
        return np.append(self._unquoted(self._is_line_end(self._text)), self.size)

    @cached_property
    def widths(self) -> Positions:
        """Count each row's fields. An empty row has none."""
        delimiters = self._unquoted(self._text == self._delimiter[0])
        return np.diff(np.searchsorted(delimiters, self.line_ends)) + (np.diff(self.line_ends) > 1)

    def raw(self, rows: Positions) -> list[bytes]:
        """Return rows as the file spells them."""
        starts, stops = (self.line_ends[rows] + 1).tolist(), self.line_ends[rows + 1].tolist()
        return list(map(self._data.__getitem__, map(slice, starts, stops)))

    def lines_of(self, rows: Positions) -> Positions:
        return np.searchsorted(np.flatnonzero(self._starts_a_line()), self.line_ends[rows]) + self._first_line

    def line_at(self, place: int) -> int:
        return int(np.count_nonzero(self._starts_a_line()[1:place])) + self._first_line

    def is_unended(self, row: int) -> bool:
        """Tell whether the file stops in this row. If so, its writer may have more to add."""
        return bool(self.line_ends[row + 1] == self.size)

    def rows_of_many_lines(self, width: int) -> tuple[Positions, Mask]:
        """Return the rows that have a line break in quotes, and whether each of their lines has `width` fields."""
        ends = np.append(np.flatnonzero(self._is_line_end(self._text)), self.size) if len(self._quotes) else None
        if ends is None or len(ends) == len(self.line_ends):
            return np.zeros(0, np.int64), np.zeros(0, np.bool_)
        fields = np.diff(np.searchsorted(np.flatnonzero(self._text == self._delimiter[0]), ends)) + 1
        owners = np.searchsorted(self.line_ends, ends[1:]) - 1
        rows = np.flatnonzero(np.bincount(owners) > 1)
        return rows, np.bincount(owners, (fields != width) & (np.diff(ends) > 1))[rows] == 0

    def _check_encoding(self) -> None:
        try:
            if not self._data.isascii():
                self._data.decode()
        except UnicodeDecodeError as error:
            raise DataError(f"line {self.line_at(error.start)} {NOT_UTF8}.") from None

    def _masked(self) -> bytes:
        """Hide the escapes, and a delimiter that Arrow cannot take. Return the data itself if it has neither."""
        text, dialect, stand_ins = self._data, self._dialect, self._stand_ins
        if dialect.delimiter != self._delimiter:
            text = text.replace(_SEPARATOR, stand_ins[_SEPARATOR])
            text = text.replace(dialect.delimiter, _SEPARATOR.ljust(len(dialect.delimiter), _PADDING))
        if dialect.escape and dialect.escape in text:
            for written, meant in dialect.escapable.items():
                if written.isascii() and (dialect.escapes_outside_quotes or written in (dialect.escape, dialect.quote)):
                    text = text.replace(dialect.escape + written, _PADDING + stand_ins.get(meant, meant))
            if dialect.escapes_outside_quotes:
                text = text.replace(dialect.escape + NULL, _PADDING + _NULL)
        if dialect.escape and not dialect.quote and dialect.line_end == b"\n":
            text = text.replace(b"\r", stand_ins[b"\r"])  # MySQL does not escape it
        return text

    def _unmask_outside_quotes(self) -> None:
        data = np.frombuffer(self._data, np.uint8)
        escapes = self._unquoted((self._text == _PADDING[0]) & (data == self._dialect.escape[0]))
        self._text = self._text.copy()
        self._text[escapes] = self._stand_ins[self._dialect.escape][0]

    def _unmasked(self, values: pa.Array) -> pa.Array:
        if self._delimiter != self._dialect.delimiter:
            binary = pc.replace_substring(values.view(pa.binary()), _SEPARATOR, self._dialect.delimiter)
            values = binary.view(pa.string())
        if _NULL in (content := offsets_and_bytes(values)[1].tobytes()):  # inside a value it is only text
            values = pc.replace_substring(values.view(pa.binary()), _NULL, self._dialect.escape + NULL)
            content = offsets_and_bytes(values)[1].tobytes()
        content = content.translate(bytes.maketrans(b"".join(self._stand_ins.values()), b"".join(self._stand_ins)))
        return pa.Array.from_buffers(pa.string(), len(values), [*values.buffers()[:2], pa.py_buffer(content)])

    def _find_quotes(self) -> Positions:
        text, quote = self._text, self._dialect.quote[0]
        quotes = np.flatnonzero(text == quote)
        # As a rule every other quote opens a value, or is the second of a pair.
        before, after = text[quotes[::2] - 1], text.take(quotes[1::2] + 1, mode="clip")
        if all((self._is_edge(beside) | (beside == quote)).all() for beside in (before, after)):
            return quotes
        return self._find_irregular_quotes(quotes)

    def _find_irregular_quotes(self, quotes: Positions) -> Positions:
        """Allow for quotes inside unquoted values, as in `5" nail`, and for spaces around quoted ones."""
        text = self._text
        is_first = np.diff(quotes, prepend=-1) > 1
        starts, stops = quotes[is_first], quotes[np.roll(is_first, -1)] + 1  # of each run of quotes
        is_odd, is_spaced = (stops - starts) % 2 == 1, text[starts - 1] == _SPACE
        starts_a_field = self._is_edge(text[starts - 1 - is_spaced], padded=True)
        # An even run changes nothing. An odd one that starts a field opens or closes, and any other leaves quotes.
        turns = np.cumsum(is_odd & starts_a_field)
        is_inside = (turns - np.maximum.accumulate(np.where(is_odd & ~starts_a_field, turns, 0))) % 2 == 1
        was_inside = np.append(False, is_inside[:-1])
        opens = ~was_inside & starts_a_field
        closes = (was_inside | opens) & ~is_inside
        spaces, ends = [starts[opens & is_spaced] - 1], stops[closes & (stops < len(text))]
        if (text[ends] == _SPACE).any():
            others = np.append(np.flatnonzero(text != _SPACE), len(text))
            counts = others[np.searchsorted(others, ends)] - ends
            spaces.append(np.repeat(ends - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()))
            ends = (ends + counts)[ends + counts < len(text)]
        if len(misplaced := ends[~self._is_edge(text[ends])]):
            raise self._bad_quote(int(starts[opens & (starts < misplaced[0])][-1]))
        if len(dropped := np.concatenate(spaces)):
            self._text, self._is_masked = text.copy(), True
            self._text[dropped] = _PADDING[0]
        return np.sort(np.concatenate([starts[opens], stops[closes] - 1]))

    def _bad_quote(self, place: int) -> DataError:
        start = self._data.rfind(b"\n", 0, place) + 1
        escape = "" if self._dialect.escape else f" {ESCAPE_REMEDY}."
        return DataError(
            f"line {self.line_at(place)} has a quote that is not closed where its value ends. Inside quotes, write a "
            f"quote twice.{escape} {QUOTE_REMEDY}.",
            values=f"{self._data[start : start + 80].decode(errors='replace')!r}",
        )

    def _is_edge(self, text: _Bytes, padded: bool = False) -> Mask:
        is_edge: Mask = (text == self._delimiter[0]) | self._is_line_end(text)
        # Padding follows only a delimiter: an escape's comes before its stand-in.
        return is_edge | (text == _PADDING[0]) if padded else is_edge

    def _is_line_end(self, text: _Bytes) -> Mask:
        return np.asarray((text == _LF) | (text == _CR))

    def _starts_a_line(self) -> Mask:
        """Mark the bytes that a new line of the file follows."""
        data = np.frombuffer(self._data, np.uint8)
        is_end: Mask = data == _LF
        return is_end | ((data == _CR) & ~np.append(is_end[1:], False)) if b"\r" in self._data else is_end

    def _unquoted(self, marks: Mask) -> Positions:
        places = np.flatnonzero(marks)
        return places[np.searchsorted(self._quotes, places) % 2 == 0] if len(self._quotes) else places

    def _joined(self, rows: Positions, least_width: int) -> _Bytes:
        """Return only these rows, each with the line end before it, and with empty fields up to `least_width`."""
        is_kept, lengths = np.zeros(len(self.widths), np.bool_), np.diff(self.line_ends)
        is_kept[rows] = True
        added = np.repeat(np.cumsum(lengths[rows]), np.maximum(0, least_width - self.widths[rows]))
        return np.append(np.insert(self._text[np.repeat(is_kept, lengths)], added, self._delimiter[0]), np.uint8(_LF))
