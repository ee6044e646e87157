"""Tombstones: (record key, ordering value) of deleted keys, in one side file for each commit that deletes.

Hudi forgets a deleted key when it rewrites the base file, and a late row would then revive it.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakewright.execution.spool import Piece
from lakewright.format import layout, parquet
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Storage
from lakewright.storage.committed import blaming, open_range


def write_tombstones(storage: Storage, instant: str, pieces: Sequence[Piece]) -> None:
    schema = pieces[0].load().schema
    with (
        storage.create(layout.tombstone_file(instant)) as sink,
        pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=False, write_page_checksum=True) as writer,
    ):
        for piece in pieces:
            writer.write_table(piece.load())


def read_tombstones(snapshot: Snapshot) -> Iterator[tuple[str, str, pa.Table]]:
    """Path, instant and rows. A side file counts only if its commit completed: Hudi's rollbacks leave ours behind."""
    timeline = snapshot.timeline
    sizes = {entry.name.partition(".")[0]: entry.size for entry in snapshot.storage.list(layout.TOMBSTONES)}
    promised = (time for time, commit in timeline.commits.items() if timeline.metadata(commit).tombstones)
    for instant in sorted({*filter(str.isdigit, sizes), *promised}):
        if snapshot.moment.shows(instant):
            with blaming(snapshot.storage, path := layout.tombstone_file(instant)):
                if instant not in sizes:
                    raise FileNotFoundError(path)
                file = parquet.open_file(open_range(snapshot.storage, path, sizes[instant]))
                yield from ((path, instant, rows) for rows in parquet.read_rows(file, file.schema_arrow.names))


def tombstones_of(snapshot: Snapshot, keys: pa.Array) -> Iterator[tuple[str, str, pa.Table]]:
    for path, instant, rows in read_tombstones(snapshot):
        yield path, instant, rows.filter(pc.is_in(rows[RECORD_KEY], value_set=keys))
