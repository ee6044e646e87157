"""This module recognises what Debezium sends in place of a value that it does not have."""

import base64
import hashlib
import json
import uuid
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from lakewright.execution.batches import Mask, as_mask
from lakewright.schema.cast import as_pairs, plain_values

_DEFAULTS = ("", "{}", "0", "AA==", "00:00:00Z", "1970-01-01T00:00:00Z")


class Placeholder:
    """This stands for a large value that an update did not change. It takes the form of its column's type."""

    def __init__(self, text: str) -> None:
        self._text, raw = text, text.encode()
        as_json = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)
        encoded, hstore = base64.b64encode(raw).decode(), {text: text}
        named = str(uuid.UUID(bytes=hashlib.md5(raw, usedforsecurity=False).digest(), version=3))
        # In JSON: text, bytes in base64 or hex, and hstore, then arrays of text, bytea, UUIDs and numbers.
        forms = [text, encoded, raw.hex(), as_json(hstore), hstore, [text], [encoded], [named], list(raw)]
        self._json_forms = pa.array(map(as_json, forms), pa.string())
        self._avro_forms = [form.encode() for form in (text, encoded, raw.hex(), as_json(hstore), named)]

    def in_json(self, texts: pa.Array) -> Mask:
        # Most columns are too short to hold one.
        if (pc.max(pc.binary_length(texts)).as_py() or 0) < len(self._text):
            return np.zeros(len(texts), np.bool_)
        return as_mask(pc.is_in(texts, self._json_forms))

    def in_avro(self, values: pa.Array) -> Mask:
        values = plain_values(values)
        if types.is_map(values.type):
            pairs = as_pairs(values)
            values = pa.ListArray.from_arrays(pairs.offsets, pairs.values.field(0))
        texts = self._avro_forms
        if types.is_list(values.type) and types.is_integer(values.type.value_type):
            values = pc.binary_join(values.cast(pa.list_(pa.string())), ",")
            texts = [",".join(map(str, self._text.encode())).encode()]
        elif types.is_list(values.type) and values.type.value_type in (pa.string(), pa.binary()):
            values = pc.binary_join(values.cast(pa.list_(pa.binary())), b",")
        if values.type not in (pa.string(), pa.binary()):
            return np.zeros(len(values), np.bool_)
        return as_mask(pc.is_in(values.cast(pa.binary()), pa.array(texts)))


def is_default(values: pa.Array) -> Mask:
    """Tell which values may only stand in a delete because their column is NOT NULL."""
    kind = values.type
    if types.is_nested(kind) or types.is_null(kind):
        return np.ones(len(values), np.bool_)
    if kind in (pa.string(), pa.binary()):
        return as_mask(pc.or_(values.is_null(), pc.is_in(values, pa.array(_DEFAULTS, kind))))
    zero = False if types.is_boolean(kind) else 0
    return as_mask(pc.equal(values, pa.scalar(zero, kind)).fill_null(True))
