"""A message's first bytes name its schema, in one of three ways.

0, then an id in 4 bytes                         Confluent's
1, then a GUID in 16 bytes                       Confluent's, as a header carries it
3, a byte for compression, then a UUID in 16     Glue Schema Registry's
"""

from typing import NamedTuple, Self
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.execution.batches import Mask, as_mask

GLUE, GLUE_ZLIB, GLUE_HEAD_BYTES = b"\3\0", b"\3\5", 18

_HEAD_BYTES = {b"\0": 5, b"\1": 17, GLUE: GLUE_HEAD_BYTES}
FRAMINGS = tuple(_HEAD_BYTES)


class SchemaId(NamedTuple):
    value: int | UUID
    is_glue: bool

    @classmethod
    def parse(cls, head: bytes) -> Self:
        return cls(UUID(bytes=head[-16:]) if head[0] else int.from_bytes(head[1:]), head.startswith(GLUE))

    def __str__(self) -> str:
        return str(self.value)


def begins_with(values: pa.Array, start: bytes, least_bytes: int) -> Mask:
    found = pc.and_(pc.starts_with(values, start), pc.greater_equal(pc.binary_length(values), least_bytes))
    return as_mask(found.fill_null(False))


def is_framed(values: pa.Array) -> Mask:
    return np.asarray(np.logical_or.reduce([begins_with(values, *head) for head in _HEAD_BYTES.items()]))


def heads(framed: pa.Array) -> pa.Array:
    """Return the bytes of each message that name its schema."""
    found = pa.nulls(len(framed), framed.type)
    for start, size in _HEAD_BYTES.items():
        if (matches := pc.starts_with(framed, start)).true_count:
            found = pc.if_else(matches, pc.binary_slice(framed, 0, size), found)
    return found
