"""No commit names a key file of the index, and each can be made again from its base file."""

from lakewright.index.key_files import KeyFiles
from lakewright.read.projection import Projection
from lakewright.side_files.kind import SideFileKind
from lakewright.snapshot.snapshot import Snapshot


class IndexFiles(SideFileKind):
    def remove_garbage(self, snapshot: Snapshot) -> None:
        if key_files := KeyFiles.of(snapshot.storage, Projection.of(snapshot, [])):
            snapshot.storage.delete_all(key_files.unneeded(snapshot))
