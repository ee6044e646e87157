"""Each commit names the tombstone files that count. A migration converts their rows instead of copying them."""

from collections.abc import Iterator

from lakewright.errors import CorruptTableError
from lakewright.format import layout
from lakewright.format.commits import ExtraMetadata
from lakewright.index.tombstones import Tombstones
from lakewright.side_files.kind import Damage, RetainedCommits, SideFileKind, instant_of
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import Storage


class TombstoneFiles(SideFileKind):
    def is_complete(self, storage: Storage, commit: ExtraMetadata) -> bool:
        return set(map(instant_of, self.paths(storage))).issuperset(commit.tombstone_files)

    def unreferenced(self, retained: RetainedCommits) -> Iterator[str]:
        """The endpoints are enough to ask, since a file that was merged into a later one is never named again."""
        timeline, since = retained.timeline, retained.since
        named = {time for commit in retained.endpoints for time in commit.tombstone_files}
        for time in sorted(set(map(instant_of, self.paths(timeline.storage))) - named):
            if time < since and timeline.is_committed(time) and timeline.completion_of(time) <= since:
                yield layout.tombstone_file(time)

    def find_damage(self, snapshot: Snapshot) -> Iterator[Damage]:
        tombstones = Tombstones(snapshot)
        for time in tombstones.files:
            try:
                sum(1 for _ in tombstones.read([time]))
            except CorruptTableError:
                problem = "It holds deleted keys, and is gone or damaged, so writes fail."
                yield Damage(layout.tombstone_file(time), problem, time)
