"""What Hudi would take from a table's metadata table, by its own rules, which are stricter than our reader's."""

from lakewright.format.listings import PARTITIONS, decode_listings, partition_of
from lakewright.format.log_file import BlockType, Header
from lakewright.metadata.table import BEGINNING, MetadataTable
from lakewright.snapshot.files import build_slices, by_group, list_folders
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Moment
from lakewright.storage import Entry


def _valid_times(table, timeline):
    completed = {each.requested for each in timeline.files.listed if each.completed and each.action != "savepoint"}
    pending = {each.requested for each in timeline.files.listed} - completed
    undoing = [each for each in timeline.instants if each.completed and each.action in ("rollback", "restore")]
    own = {time for time, each in table.writes.items() if each.completed and each.action == "deltacommit"}
    if timeline.version < 8:
        own = {time for time in own if len(time) == 20 or time.startswith(BEGINNING)}
    return completed.union(own - pending, *map(timeline.undone_by, undoing))


def _merge(older, newer):
    """A delete that meets an add removes both."""
    merged = dict(older)
    for name, size in newer.items():
        if size is None and merged.get(name) is not None:
            del merged[name]
        else:
            merged[name] = size and max(size, merged.get(name) or 0)
    return merged


def hudis_listing(timeline):
    """Each partition's files and their sizes. Logs merge among themselves first, then with the base file."""
    table, blocks, logged = MetadataTable.load(timeline.storage, timeline.dialect), [], {}
    for block in (block for log in table.newest_logs for block in table.blocks(log)):
        if block.frame.type == BlockType.COMMAND:
            blocks = [each for each in blocks if each.time != block.frame.header[Header.ROLLED_BACK]]
        else:
            blocks.append(block)
    valid = _valid_times(table, timeline)
    for block in (block for block in blocks if block.time in valid and table.is_committed(block.time)):
        for key, listing in decode_listings(block.content.to_pybytes(), bool):
            logged[key] = _merge(logged.get(key, {}), listing)
    base = dict(decode_listings(table.storage.get(table.base.path), bool))
    merged = {key: _merge(base.get(key, {}), logged.get(key, {})) for key in base | logged}
    live = {key: {name: size for name, size in files.items() if size is not None} for key, files in merged.items()}
    return {partition_of(key): live.get(key, {}) for key in live[PARTITIONS]}


def latest_files(timeline, folders):
    """The files of the slices that a reader would take from these listings."""
    replacing = (each for each in timeline.commits.values() if each.action == "replacecommit")
    replaced = {group for each in replacing for group in timeline.metadata(each).replaced}
    groups = (pair for folder, entries in folders for pair in by_group(folder, entries) if pair[0] not in replaced)
    slices = (each for pair in groups for each in build_slices(*pair, Moment(timeline))[-1:])
    return {(file.path, file.size) for each in slices for file in each.files}


def latest_listed_files(timeline):
    listed = hudis_listing(timeline).items()
    return latest_files(
        timeline, ((key, [Entry(name, False, size, 0) for name, size in files.items()]) for key, files in listed)
    )


def assert_lists_what_is_stored(storage):
    """Of a table at rest, with no leftovers."""
    timeline = Snapshot.load(storage).timeline
    stored = {
        folder: {file.name: file.size for _, files in by_group(folder, entries) for file in files}
        for folder, entries in list_folders(storage)
        if any(entry.name == ".hoodie_partition_metadata" for entry in entries)
    }
    assert hudis_listing(timeline) == stored
