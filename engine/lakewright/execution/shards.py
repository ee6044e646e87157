"""This module cuts rows that outgrow memory into shards by hash, so that all of a key's rows meet in one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakewright.execution.batches import resized
from lakewright.execution.hashing import hash_text
from lakewright.execution.spill import Piece, SpillStore, load_all

# Past this, keeping track of the pieces would itself outgrow memory, so shards grow instead.
_MOST_SHARDS = 1024


def shards_for(nbytes: int, shard_bytes: int) -> int:
    return min(math.ceil(nbytes / shard_bytes), _MOST_SHARDS)


def spread(rows: pa.Table, hashes: NDArray[np.uint64], shard_count: int, spill: SpillStore) -> dict[int, Piece]:
    """Spill the rows by shard."""
    return spill.put_split(rows, ((hashes >> np.uint64(32)) * np.uint64(shard_count) >> np.uint64(32)).view(np.int64))


def gather(spreads: Iterable[dict[int, Piece]]) -> defaultdict[int, list[Piece]]:
    """Return each shard's pieces, in the order in which they were spread."""
    shards = defaultdict(list)
    for pieces in spreads:
        for shard, piece in pieces.items():
            shards[shard].append(piece)
    return shards


def joint_shards(sides: Sequence[Iterable[pa.Table]], key: str, shard_bytes: int) -> Iterator[list[pa.Table]]:
    """Yield a table of each side at a time, of about `shard_bytes` together, in which all of a key's rows meet.

    Each side must have a table, even if that is empty.
    """
    with SpillStore(0) as by_hash:
        with SpillStore(shard_bytes) as in_order:
            pieces = [[in_order.put(rows) for rows in side] for side in sides]
            count = shards_for(sum(piece.nbytes for some in pieces for piece in some), shard_bytes)
            if count <= 1:
                yield list(map(load_all, pieces))
                return
            empty = [some[0].load().schema.empty_table() for some in pieces]
            chunks = (resized((piece.load() for piece in some), shard_bytes) for some in pieces)
            shards = [gather(spread(rows, hash_text(rows[key]), count, by_hash) for rows in side) for side in chunks]
            del pieces
        for shard in range(count):
            yield [load_all(side[shard]) if side[shard] else none for side, none in zip(shards, empty, strict=True)]
