"""This module reads the `all_versions` view, which has every version that the table's files still store, unmerged."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.format.properties import TableProperties
from lakewright.read.logs import Block, before_log_compaction, committed_blocks
from lakewright.read.request import ReadRequest
from lakewright.read.scan import Rows
from lakewright.read.slices import SliceReader
from lakewright.schema.keys import from_text, key_parts
from lakewright.schema.meta import COMMIT_TIME, DELETED, FILE_NAME, PARTITION_PATH, RECORD_KEY
from lakewright.snapshot.files import DataFile, FileSlice
from lakewright.snapshot.timeline import FileGroup, Timeline

IS_DELETE = pa.field("_is_delete", pa.bool_())


def stored_versions(reader: SliceReader, file_slice: FileSlice) -> Iterator[tuple[DataFile, str, pa.Table]]:
    """Yield a slice's versions unmerged, in order of arrival, with their file and the instant that wrote them."""
    files, properties = reader.file_reader, reader.projection.properties
    if base := file_slice.base:
        yield from ((base, base.instant, rows) for rows in files.base(base, reader.where))
    for block in before_log_compaction(committed_blocks(file_slice.logs, reader.moment)):
        for rows in files.block(block):
            yield block.file, block.instant, _with_known_values(rows, properties, block)


def all_versions(request: ReadRequest) -> Rows:
    """Plan the view. Each version is given once, however many files have copied it."""
    snapshot = request.snapshot
    request.rows()  # Planning the snapshot's read checks that none of its files is missing.
    stored_groups = [slices for slices, _ in snapshot.stored_groups() if slices]
    copies = _redundant_clusterings(snapshot.timeline, {slices[0].group for slices in stored_groups})
    groups = [list(request.reader.prune(slices)) for slices in stored_groups]

    def read_group(reader: SliceReader, slices: list[FileSlice]) -> Generator[pa.Table, None, None]:
        # A base file copies the rows that did not change. Their commit time tells that they were given before.
        times_given: set[str] = set()
        for file_slice in slices:
            earlier = pa.array(sorted(times_given), pa.string())
            for file, instant, rows in stored_versions(reader, file_slice):
                if not file.is_log:
                    rows = rows.filter(pc.invert(pc.is_in(rows[COMMIT_TIME], value_set=earlier)))
                times_given.update(pc.unique(rows[COMMIT_TIME]).drop_null().to_pylist())
                if instant not in copies:
                    rows = rows.append_column(IS_DELETE, rows[DELETED])
                    yield reader.where.apply(rows) if reader.where else rows

    def read(columns: Sequence[str]) -> Generator[pa.Table, None, None]:
        reader = request.reading([*columns, COMMIT_TIME])
        return request.executor.interleave(read_group(reader, slices) for slices in groups)

    return read


def _redundant_clusterings(timeline: Timeline, stored_groups: set[FileGroup]) -> set[str]:
    """Clustering only copies rows, so its files add nothing while the groups that it replaced are still stored."""
    return {
        commit.requested
        for commit in timeline.commits.values()
        if commit.action == "replacecommit" and commit.requested > (timeline.earliest_retained or "")
        if (metadata := timeline.metadata(commit)).is_service and stored_groups.issuperset(metadata.replaced)
    }


def _with_known_values(rows: pa.Table, properties: TableProperties, block: Block) -> pa.Table:
    """Name the file in a block's rows. A delete block has only keys and ordering values, so add all else we know."""
    texts = {FILE_NAME: pa.repeat(block.file.name, rows.num_rows)}
    if pc.all(rows[DELETED]).as_py():
        texts |= {name: pa.repeat(text, rows.num_rows) for name, text in _values_of_deletes(properties, block).items()}
        if key := properties.contract.key:
            texts |= key_parts(rows[RECORD_KEY], key)
    for name, text in texts.items():
        if (position := rows.schema.get_field_index(name)) >= 0:
            with suppress(pa.ArrowException):  # A key that another engine spelt in a way of its own stays null.
                known = from_text(text, rows.field(position).type)
                column = known if name == FILE_NAME else pc.coalesce(rows[name], known)
                rows = rows.set_column(position, rows.field(position), column)
    return rows


def _values_of_deletes(properties: TableProperties, block: Block) -> dict[str, str]:
    partitioning, partition = properties.partitioning, block.file.partition
    folders = partitioning.values(partition)
    values = {name: text for name, text in folders.items() if text and name in partitioning.literal}
    if marker := properties.contract.delete_marker:
        values[marker] = "true"
    return {COMMIT_TIME: block.instant, PARTITION_PATH: partition, **values}
