"""Tombstones: (record key, ordering value) of deleted keys, in one side file for each commit that deletes.

Hudi forgets a deleted key when it rewrites the base file, and a late row would then revive it.
"""

from collections.abc import Sequence

import pyarrow.parquet as pq

from lakewright.execution.spool import Piece
from lakewright.format import layout
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Storage


def write_tombstones(storage: Storage, instant: str, pieces: Sequence[Piece]) -> None:
    schema = pieces[0].load().schema
    with (
        storage.create(layout.tombstone_file(instant)) as sink,
        pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=False, write_page_checksum=True) as writer,
    ):
        for piece in pieces:
            writer.write_table(piece.load())


def tombstone_files(snapshot: Snapshot) -> list[str]:
    """A side file counts only if its commit completed: Hudi's rollbacks leave ours behind."""
    instants = sorted(entry.name.partition(".")[0] for entry in snapshot.storage.list(layout.TOMBSTONES))
    return [layout.tombstone_file(instant) for instant in instants if instant in snapshot.timeline.commits]
