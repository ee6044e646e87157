"""This takes JSON apart a column at a time. Every value stays JSON text, so `"1"` is not `1`; JSON's null is null."""

from collections.abc import Callable, Sequence

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, Positions, as_mask, flat
from lakewright.execution.sql import literal
from lakewright.execution.text_queries import select_from_texts
from lakewright.schema.cast import null_mask, offsets_of
from lakewright.sources.codecs.messages import DecodeError, grouped

MAX_FIELDS = 2_000
NOT_JSON = "it is not valid JSON"

_MOST_KINDS = 16


def evaluate(texts: pa.Array, *expressions: str) -> list[pa.Array]:
    """Evaluate SQL expressions of `j`, which stands for each of `texts`."""
    named = ", ".join(f"{expression} AS c{number}" for number, expression in enumerate(expressions))
    try:
        result = select_from_texts(named, texts)
    except (duckdb.InvalidInputException, duckdb.ConversionException):
        raise DecodeError("a value is not valid JSON, or not valid base64") from None
    return list(map(flat, result.columns))


def extract(texts: pa.Array, pointers: Sequence[str]) -> tuple[Mask, list[pa.Array]]:
    """Tell which texts are JSON, and give for those the value at each pointer."""
    [found] = evaluate(texts, f"try(json_extract(j, [{', '.join(map(literal, pointers))}]))")
    return as_mask(found.is_valid()), _columns(_with_nulls(found.flatten()), len(pointers))


def starts(texts: pa.Array, character: str) -> Mask:
    return as_mask(pc.starts_with(texts, character).fill_null(False))


def all_match(texts: pa.Array, pattern: str) -> bool:
    # Most columns fail at their first value.
    return all(pc.all(pc.match_substring_regex(some, pattern), min_count=0).as_py() for some in (texts[:1], texts))


def members(objects: pa.Array) -> dict[str, pa.Array]:
    """Return a column for each key that any of the objects has."""
    return _members(*entries(objects))


def members_by_keys(objects: pa.Array) -> list[tuple[Positions, dict[str, pa.Array]]]:
    """Return the places of the objects that have the same keys, and their columns. Too many kinds are taken as one."""
    keys, values = entries(objects)
    if not _are_alike(keys):
        kinds = pc.dictionary_encode(pc.binary_join(keys, "\0"), null_encoding="encode")
        if len(kinds.dictionary) <= _MOST_KINDS:
            return [(places, members(objects.take(places))) for _, places in grouped(kinds.indices.to_numpy())]
    return [(np.arange(len(objects)), _members(keys, values))]


def _are_alike(keys: pa.Array) -> bool:
    """As a rule all objects have the same keys in the same order."""
    return bool(len(keys) and not keys.null_count and keys[1:].equals(keys[:-1]))


def _members(keys: pa.Array, values: pa.Array) -> dict[str, pa.Array]:
    are_alike = _are_alike(keys)
    names = pc.dictionary_encode((keys[:1] if are_alike else keys).flatten())
    if len(names.dictionary) > MAX_FIELDS:
        raise DecodeError(f"an object has over {MAX_FIELDS:,} different keys")
    if are_alike:
        return dict(zip(names.to_pylist(), _columns(values, len(names)), strict=True))
    owners, columns = pc.list_parent_indices(keys).to_numpy(), {}
    for code, places in grouped(names.indices.to_numpy().astype(np.uint16)):
        sources = np.full(len(keys), -1)
        sources[owners[places]] = places
        columns[names.dictionary[code].as_py()] = values.take(pa.array(sources, mask=sources < 0))
    return columns


def entries(objects: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the list of each object's keys, and the values of all the objects."""
    require(objects, "{", "an object")
    keys, values = evaluate(objects, "json_keys(j)", "json_extract(j, '$.*')")
    return keys, _with_nulls(values.flatten())


def as_maps(objects: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    keys, values = entries(objects)
    return pa.MapArray.from_arrays(offsets_of(keys), keys.flatten(), convert(values), mask=null_mask(objects))


def as_lists(arrays: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    require(arrays, "[", "an array")
    [lists] = evaluate(arrays, "json_extract(j, '$[*]')")
    return pa.ListArray.from_arrays(offsets_of(lists), convert(_with_nulls(lists.flatten())), mask=null_mask(arrays))


def unquoted(texts: pa.Array) -> pa.Array:
    """Take strings out of their quotes. Any other value stays as it is spelt."""
    if (np.frombuffer(texts.buffers()[2] or b"", np.uint8) == ord("\\")).any():
        return evaluate(texts, "json_extract_string(j, '$')")[0]
    return pc.ascii_trim(texts, '"')


def require(texts: pa.Array, start: str, what: str) -> None:
    if pc.starts_with(texts, start).false_count:
        raise DecodeError(f"a value is not {what}")


def _with_nulls(texts: pa.Array) -> pa.Array:
    if not (is_null := pc.equal(texts, "null")).true_count:
        return texts
    if texts.offset:
        return pc.if_else(is_null, None, texts)
    is_valid = pc.invert(is_null).fill_null(False)
    return pa.Array.from_buffers(texts.type, len(texts), [is_valid.buffers()[1], *texts.buffers()[1:]])


def _columns(values: pa.Array, count: int) -> list[pa.Array]:
    """Split rows of `count` values, which lie one after another, into columns."""
    rows = len(values) // max(count, 1)
    is_valid = as_mask(values.is_valid()) if values.null_count else None
    return [
        pc.take(values, np.arange(number, len(values), count), boundscheck=False)
        if is_valid is None or is_valid[number::count].any()
        else pa.nulls(rows, values.type)
        for number in range(count)
    ]
