"""The folders of partitions that have no file left are removed, since every plan lists every folder."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from lakewright.commit.committer import Committer
from lakewright.commit.metadata_keeper import MetadataUpdater
from lakewright.format import layout
from lakewright.format.properties import partition_metadata
from lakewright.snapshot.timeline import WRITING, Timeline

_MOST_AT_ONCE = 20  # under the lock


def remove(committer: Committer, partitions: Sequence[str]) -> None:
    """Remove folders only while nothing is being written: a write that found a partition's marker counts on it."""
    storage = committer.storage
    for start in range(0, len(partitions), _MOST_AT_ONCE):
        with committer.locked():
            timeline, removed = committer.snapshot().timeline, []
            if timeline.pending(*WRITING):
                return
            batch = partitions[start : start + _MOST_AT_ONCE]
            empty = [each for each in batch if all(layout.PARTITION_METADATA in e.name for e in storage.list(each))]
            if empty and (updater := MetadataUpdater.of(committer, timeline)):
                updater.forget(partitions=empty)
            try:
                for partition in empty:
                    removed.append(partition)
                    storage.delete(layout.join(partition, layout.PARTITION_METADATA))
                    for folder in (partition, *map(str, PurePosixPath(partition).parents[:-1])):
                        storage.remove_folder(folder)
            finally:
                # No lock fences a delete: a write may have begun while this process stood still.
                if removed and Timeline.load(storage, timeline.version).latest != timeline.latest:
                    for partition in removed:
                        path = layout.join(partition, layout.PARTITION_METADATA)
                        storage.put_if_absent(path, partition_metadata(partition, timeline.latest))
