"""Hudi's bucket index: a key's file group within its partition follows from Java's hash of the key."""

from collections.abc import Sequence
from itertools import count
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakewright.config.table import TableContract
from lakewright.errors import DataError
from lakewright.execution.batches import Positions, flat, resized, split_by
from lakewright.execution.shards import gather
from lakewright.execution.spool import Piece, Spool
from lakewright.format.file_names import file_id
from lakewright.schema.keys import as_text
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup

_CHUNK_BYTES = 32 * 2**20


def new_group_of(bucket: int, unique: UUID) -> UUID:
    return UUID(f"{bucket:08}{str(unique)[8:]}")


def shared_group_of(bucket: int, partition: str, snapshot: Snapshot) -> str:
    """Under non-blocking concurrency all writers give a new bucket one id: Hudi's, or the next if it was replaced."""
    ids = (file_id(new_group_of(bucket, UUID(int=0)), generation) for generation in count())
    return next(each for each in ids if not snapshot.inventory.replaced_at(FileGroup(partition, each), snapshot.moment))


def by_bucket(pieces: Sequence[Piece], contract: TableContract, spool: Spool) -> dict[int, list[Piece]]:
    chunks = resized((piece.load() for piece in pieces), _CHUNK_BYTES)
    splits = (split_by(rows, buckets_of(rows, contract)) for rows in chunks)
    return gather(dict(zip(parts, spool.put_all(parts.values()), strict=True)) for parts in splits)


def buckets_of(rows: pa.Table, contract: TableContract) -> Positions:
    """The hash of a Java list: of each key column's text, or of the record key if there is one column."""
    several = len(contract.key) > 1
    parts = [as_text(rows[name]) for name in contract.key] if several else [rows[RECORD_KEY]]
    # Hudi finds the parts again by looking for commas and colons in the record key.
    misread = "(?s),.*:" if several else f"(?s)^{contract.key[0]}:.*,|,{contract.key[0]}:"
    hashes = np.ones(rows.num_rows, np.uint32)
    for part in parts:
        if len(found := part.filter(pc.match_substring_regex(part, misread))):
            raise DataError(
                f"The key {found[0].as_py()!r} has a comma and a colon, so Spark would look for it in another bucket. "
                "Change it, or use a table without buckets."
            )
        hashes = hashes * np.uint32(31) + _java_hashes(flat(part))
    return ((hashes & np.uint32(0x7FFFFFFF)) % np.uint32(contract.buckets or 1)).astype(np.int64)


def _java_hashes(texts: pa.Array) -> NDArray[np.uint32]:
    """`String.hashCode`: the UTF-16 units as the digits of a number in base 31."""
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), "")[0].as_py()
    units = np.frombuffer(joined.encode("utf-16-le"), np.uint16)
    lengths = pc.utf8_length(texts).to_numpy()
    if len(units) > lengths.sum():  # a character beyond U+FFFF takes two
        lengths = lengths + pc.count_substring_regex(texts, r"[\x{10000}-\x{10FFFF}]").to_numpy()
    ends = np.cumsum(lengths)
    powers = np.concatenate([[1], np.cumprod(np.full(lengths.max(), 31), dtype=np.uint32)]).astype(np.uint32)
    terms = units * powers[np.repeat(ends, lengths) - 1 - np.arange(len(units))]
    totals = np.concatenate([[0], np.cumsum(terms, dtype=np.uint32)]).astype(np.uint32)
    return np.asarray(totals[ends] - totals[ends - lengths])
