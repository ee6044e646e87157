"""No commit names these side files, and losing one loses no row."""

from collections.abc import Iterator

from lakewright.format import layout
from lakewright.format.digest import digest_path
from lakewright.index.key_files import KeyFiles
from lakewright.read.projection import Projection
from lakewright.side_files.kind import Damage, SideFileKind
from lakewright.snapshot.snapshot import Snapshot

_DEAD_AFTER_SECONDS = 3600


class IndexFiles(SideFileKind):
    """A key file of the index can be made again from its base file."""

    def remove_garbage(self, snapshot: Snapshot) -> None:
        if key_files := KeyFiles.of(snapshot.storage, Projection.of(snapshot, [])):
            snapshot.storage.delete_all(key_files.unneeded(snapshot))


class DigestFiles(SideFileKind):
    """Archival writes the digests of the timeline, and deletes all but the latest."""

    def find_damage(self, snapshot: Snapshot) -> Iterator[Damage]:
        timeline = snapshot.timeline
        if not timeline.digest and (times := [time for time in timeline.digests.stored if time <= timeline.latest]):
            remedy = "The next `lakewright archive` writes a new one."
            yield Damage(digest_path(max(times)), "It is damaged, so planning is slow.", remedy=remedy)


class ScratchFiles(SideFileKind):
    """A write spills rows for its workers to a folder of its own. While it lives, it touches a file there often."""

    def remove_garbage(self, snapshot: Snapshot) -> None:
        storage = snapshot.storage
        for folder in (layout.join(self.folder, entry.name) for entry in storage.list(self.folder)):
            times = [entry.modified for entry in storage.list(folder)]
            if times and storage.now() - max(times) > _DEAD_AFTER_SECONDS:
                storage.delete_folder(folder)
