"""This module cuts a JSON file into the texts of its rows, a block at a time, without parsing them."""

import codecs
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask, offsets_and_bytes

BLOCK_BYTES = 8 * 2**20
MAX_OBJECT_BYTES = 16 * 2**20

_BLANKS = " \t\r\n\ufeff"
_OPEN, _CLOSE, _QUOTE, _COLON, _LF = b'{}":\n'


class Chunk(NamedTuple):
    texts: pa.Array
    lines: Positions  # on which each text begins


Layout = Callable[[Path], Iterator[Chunk]]


class LayoutError(DataError):
    """The file is not laid out as was tried."""

    @classmethod
    def at(cls, line: int) -> "LayoutError":
        return cls(
            f"not valid JSON near line {line}, or has a row of over {MAX_OBJECT_BYTES // 2**20} MiB. Each row is one "
            "object. If the file is still being written, run again when it is done; if it is not UTF-8, set `encoding`."
        )


def likely_layouts(path: Path) -> tuple[Layout, Layout]:
    """Return both layouts, the likelier first."""
    with path.open("rb") as stream:
        first = stream.read(2**16).removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0].rstrip()
    return (objects, lines) if first.startswith(b"[") or first.endswith((b"{", b"[", b",")) else (lines, objects)


def lines(path: Path) -> Iterator[Chunk]:
    """Yield the lines that are not blank."""
    line = 1
    with path.open("rb") as stream:
        while data := stream.read(BLOCK_BYTES) + stream.readline(MAX_OBJECT_BYTES + 2):
            bounds = np.concatenate([[0], np.flatnonzero(np.frombuffer(data, np.uint8) == _LF) + 1, [len(data)]])
            if (lengths := np.diff(bounds)).max() > MAX_OBJECT_BYTES + 1:
                raise LayoutError.at(line + int(lengths.argmax()))
            _check_encoding(data, line)
            texts = pc.utf8_trim(_pieces(data, bounds), _BLANKS)
            if len(kept := np.flatnonzero(pc.binary_length(texts).to_numpy())):
                yield Chunk(texts[: len(kept)] if kept[-1] < len(kept) else texts.take(kept), kept + line)
            line += len(bounds) - 2


def objects(path: Path) -> Iterator[Chunk]:
    """Yield the outermost objects, which may be in an array, and may take many lines each or share one."""
    rest, line, open_arrays, is_last = b"", 1, 0, False
    with path.open("rb") as stream:
        while not is_last:
            data = rest + (more := stream.read(BLOCK_BYTES))
            is_last = len(more) < BLOCK_BYTES
            _, _, braces, are_opening = _structure(data)
            depths = np.cumsum(np.where(are_opening, 1, -1))
            stops = braces[depths == 0] + 1
            starts = braces[are_opening & (depths == 1)][: len(stops)]
            end = len(data) if is_last else int(stops.max(initial=0))
            line_ends = np.flatnonzero(np.frombuffer(data, np.uint8, end) == _LF)
            _check_encoding(data[:end], line)
            if (depths < 0).any():
                raise LayoutError.at(line + data.count(b"\n", 0, braces[np.argmax(depths < 0)]))
            bounds = np.concatenate([[0], np.column_stack([starts, stops]).ravel(), [end]])
            pieces = _pieces(data, bounds)
            gaps = pieces.take(np.arange(0, len(pieces), 2))
            is_bad = np.diff(np.append(bounds, len(data))) > MAX_OBJECT_BYTES
            is_bad[::2] |= as_mask(pc.not_equal(pc.utf8_trim(gaps, f"{_BLANKS},[]"), ""))
            between = offsets_and_bytes(gaps)[1].tobytes()
            open_arrays += between.count(b"[") - between.count(b"]")
            is_bad[-1] |= is_last and open_arrays != 0
            if is_bad.any():
                raise LayoutError.at(line + int(np.searchsorted(line_ends, bounds[is_bad.argmax()], "right")))
            if len(starts):
                yield Chunk(pieces.take(np.arange(1, len(pieces), 2)), np.searchsorted(line_ends, starts) + line)
            rest, line = data[end:], line + len(line_ends)


def most_keys(content: memoryview) -> int:
    """Count the colons that may follow a key."""
    text = np.frombuffer(content, np.uint8)
    return int(np.count_nonzero((text[1:] == _COLON) & (text[:-1] <= _QUOTE)))


def may_have_long_numbers(text: NDArray[np.uint8]) -> bool:
    """Seventeen digits and points in a row fill three neighbouring groups of four bytes."""
    is_full = (text[: len(text) // 4 * 4] - np.uint8(ord(".")) <= ord("9") - ord(".")).view(np.uint32) == 0x01010101
    return bool((is_full[2:] & is_full[1:-1] & is_full[:-2]).any())


def repeat_a_key(texts: pa.Array) -> Positions:
    """Return the indexes of the texts, all valid JSON, in which one object has a key twice."""
    offsets, content = offsets_and_bytes(texts)
    data = content.tobytes()
    text, quotes, braces, are_opening = _structure(data)
    # A key is the last string before a colon.
    ends = np.searchsorted(quotes, np.flatnonzero(text == _COLON))
    ends = ends[ends % 2 == 0]
    if not len(ends):
        return np.zeros(0, np.int64)
    starts = quotes[ends - 2]
    keys = _pieces(data, np.column_stack([starts, quotes[ends - 1]]).ravel()).take(np.arange(0, 2 * len(ends), 2))
    names = pc.dictionary_encode(keys)
    # In the order of their depths, an object's braces follow one another, and its opening one comes first.
    order = np.argsort(np.cumsum(np.where(are_opening, 1, -1)).astype(np.uint16), kind="stable")
    object_after = np.empty(len(braces), np.int64)
    object_after[order] = np.cumsum(are_opening[order])
    pairs = object_after[np.searchsorted(braces, starts) - 1] * len(names.dictionary) + names.indices.to_numpy()
    ordered = np.sort(pairs)
    repeated = starts[np.isin(pairs, ordered[1:][ordered[1:] == ordered[:-1]])]
    return np.unique(np.searchsorted(offsets - offsets[0], repeated, "right") - 1)


def _structure(data: bytes) -> tuple[NDArray[np.uint8], Positions, Positions, Mask]:
    """Return the bytes, the places of the quotes and of the braces outside strings, and which of those open."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    text = np.frombuffer(data, np.uint8)
    quotes, braces = np.flatnonzero(text == _QUOTE), np.flatnonzero((text == _OPEN) | (text == _CLOSE))
    braces = braces[np.searchsorted(quotes, braces) % 2 == 0]
    return text, quotes, braces, text[braces] == _OPEN


def _pieces(data: bytes, bounds: Positions) -> pa.Array:
    buffers = [None, pa.py_buffer(bounds.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(bounds) - 1, buffers)


def _check_encoding(data: bytes, line: int) -> None:
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        line += data.count(b"\n", 0, error.start)
        raise DataError(f"line {line} is not UTF-8. Set the source's `encoding`, such as cp1252 or utf-16.") from None
