"""This module cuts rows that outgrow memory into shards by hash, so that all of a key's rows meet in one."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lakewright.execution.spill import Piece, SpillStore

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
