"""Archival writes the digests of the timeline, and deletes all but the latest."""

from collections.abc import Iterator

from lakewright.format.digest import digest_path
from lakewright.side_files.kind import Damage, SideFileKind
from lakewright.snapshot.snapshot import Snapshot


class DigestFiles(SideFileKind):
    def find_damage(self, snapshot: Snapshot) -> Iterator[Damage]:
        timeline = snapshot.timeline
        if not timeline.digest and (times := [time for time in timeline.digests.stored if time <= timeline.latest]):
            remedy = "The next `lakewright archive` writes a new one."
            yield Damage(digest_path(max(times)), "It is damaged, so planning is slow.", remedy=remedy)
