"""A base file that misled Spark, and that may be all that is left of a lost commit, is kept among the side files."""

from collections.abc import Iterator

from lakewright.side_files.kind import Damage, SideFileKind
from lakewright.snapshot.snapshot import Snapshot


class StrayFiles(SideFileKind):
    """Like any orphan that nothing explains, these go only when a cleaning is told to delete all orphans."""

    def find_damage(self, snapshot: Snapshot) -> Iterator[Damage]:
        problem = "It was moved out of its partition, since no instant has its time. Its commit may have been lost."
        remedy = "Put it and its timeline files back, or run `lakewright clean --all-orphans`."
        return (Damage(path, problem, remedy=remedy) for path in self.paths(snapshot.storage))
