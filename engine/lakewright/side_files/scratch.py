"""A write spills rows for its workers to a folder of its own. While it lives, it touches a file there often."""

from lakewright.format import layout
from lakewright.side_files.kind import SideFileKind
from lakewright.snapshot.snapshot import Snapshot

_DEAD_AFTER_SECONDS = 3600


class ScratchFiles(SideFileKind):
    def remove_garbage(self, snapshot: Snapshot) -> None:
        storage = snapshot.storage
        for folder in (layout.join(self.folder, entry.name) for entry in storage.list(self.folder)):
            times = [entry.modified for entry in storage.list(folder)]
            if times and storage.now() - max(times) > _DEAD_AFTER_SECONDS:
                storage.delete_folder(folder)
