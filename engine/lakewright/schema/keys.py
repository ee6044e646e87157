"""Record keys: a row's key columns as the text that Hudi's key generators give."""

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.config.table import TableContract
from lakewright.errors import DataError

MAX_KEY_BYTES = 16_384

_EMPTY, _NULL = "__empty__", "__null__"


def is_composite(contract: TableContract) -> bool:
    """Whether keys read `a:1,b:2`. Hudi also spells one key field so when there are several partition fields."""
    return len(contract.key) > 1 or len(contract.partition_by) > 1


def record_keys(rows: pa.Table, contract: TableContract) -> pa.ChunkedArray:
    """The key columns must hold no nulls."""
    texts = [_as_text(rows[name]) for name in contract.key]
    if is_composite(contract):
        parts = []
        for position, (name, text) in enumerate(zip(contract.key, texts, strict=True)):
            if types.is_string(rows[name].type):
                _refuse_ambiguous(text, name, contract.key[position + 1 : position + 2])
                text = pc.if_else(pc.equal(text, ""), _EMPTY, text)
            parts += [f"{',' if position else ''}{name}:", text]
        keys = pc.binary_join_element_wise(*parts, "")
    else:
        (keys,) = texts
    lengths = pc.min_max(pc.binary_length(keys)).as_py()
    if lengths["min"] == 0:
        raise DataError(f"Key column {contract.key[0]!r} holds empty text, which Hudi takes for no key. Fill it in.")
    if (lengths["max"] or 0) > MAX_KEY_BYTES:
        raise DataError(f"A key is {lengths['max']} bytes long; the limit is {MAX_KEY_BYTES}. Key on a hash of it.")
    return keys


def _as_text(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return (values.cast(pa.int64()) if types.is_timestamp(values.type) else values).cast(pa.string())


def _refuse_ambiguous(text: pa.ChunkedArray, name: str, following: tuple[str, ...]) -> None:
    """Hudi escapes nothing in a composite key, so these values could spell another row's key."""
    ambiguous = pc.is_in(text, pa.array([_EMPTY, _NULL]))
    for next_name in following:
        ambiguous = pc.or_(ambiguous, pc.match_substring(text, f",{next_name}:"))
    if len(found := text.filter(ambiguous)):
        raise DataError(
            f"Key column {name!r} holds {found[0].as_py()!r}, with which two different keys would be stored alike. "
            "Change that value, or key the table on other columns."
        )
