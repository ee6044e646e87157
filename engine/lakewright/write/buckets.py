"""Under Hudi's bucket index, a key's file group within its partition follows from Java's hash of the key."""

from collections.abc import Sequence
from itertools import count
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakewright.config.table import TableContract
from lakewright.errors import DataError
from lakewright.execution.batches import Mask, Positions, as_mask, flat, resized
from lakewright.execution.shards import gather
from lakewright.execution.spill import Piece, SpillStore
from lakewright.format.dialects import DIALECTS
from lakewright.format.file_names import file_id
from lakewright.schema.keys import as_text, is_composite
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup

_CHUNK_BYTES = 32 * 2**20


def new_group_of(bucket: int, unique: UUID) -> UUID:
    return UUID(f"{bucket:08}{str(unique)[8:]}")


def shared_group_of(bucket: int, partition: str, snapshot: Snapshot) -> str:
    """Under non-blocking concurrency all writers give a new bucket one id: Hudi's, or the next if it was replaced."""
    ids = (file_id(new_group_of(bucket, UUID(int=0)), generation) for generation in count())
    inventory = snapshot.present_inventory
    return next(each for each in ids if not inventory.replaced_at(FileGroup(partition, each), snapshot.moment))


def by_bucket(pieces: Sequence[Piece], contract: TableContract, spill: SpillStore) -> dict[int, list[Piece]]:
    chunks = resized((piece.load() for piece in pieces), _CHUNK_BYTES)
    return gather(spill.put_split(rows, buckets_of(rows, contract)) for rows in chunks)


def buckets_of(rows: pa.Table, contract: TableContract) -> Positions:
    hashes, is_misread = key_hashes(rows, contract)
    if is_misread.any():
        separators = DIALECTS[contract.version].bucket_key_separators
        raise DataError(
            f"A key in {', '.join(contract.key)} has {separators}, so Spark would look for it in another bucket. "
            "Change it, or use a table without buckets.",
            values=repr(rows[RECORD_KEY].filter(is_misread)[0].as_py()),
        )
    return hashes % (contract.buckets or 1)


def key_hashes(rows: pa.Table, contract: TableContract) -> tuple[Positions, Mask]:
    """Return the hash of a Java list of the key's parts, and the rows whose parts Hudi would take otherwise.

    It finds them again by looking for commas and colons in the record key.
    """
    conventions, name = contract.conventions, contract.key[0]
    misread = DIALECTS[contract.version].misread_bucket_keys(contract, is_composite(contract))
    columns = conventions.bucket_columns or contract.key
    if len(contract.key) > 1:
        parts = [as_text(rows[each], conventions.key_times) for each in columns]
    elif is_composite(contract) and not conventions.buckets_hash_name:
        parts, misread = [as_text(rows[name], conventions.key_times)], ","
    else:
        parts = [rows[RECORD_KEY]]
    hashes, is_misread = np.ones(rows.num_rows, np.uint32), np.zeros(rows.num_rows, np.bool_)
    for part in parts:
        is_misread |= as_mask(pc.match_substring_regex(part, misread).fill_null(True))
        hashes = hashes * np.uint32(31) + _java_hashes(flat(part).fill_null(""))
    return (hashes & np.uint32(0x7FFFFFFF)).astype(np.int64), is_misread


def _java_hashes(texts: pa.Array) -> NDArray[np.uint32]:
    """Java's `String.hashCode` takes the UTF-16 units as the digits of a number in base 31."""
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
