"""A handle can say how its last write left the table, with no request to storage."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import pyarrow as pa

from lakewright.format.commits import WriteStat
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup


class TableFigures(NamedTuple):
    """The logs are those that a read must merge. What others committed during the write is not counted."""

    schema: pa.Schema
    log_files: int
    log_bytes: int


class LastWrite:
    """This keeps what one handle's last write began from, and what it wrote."""

    _last: tuple[Instant, Snapshot, Sequence[WriteStat], Set[FileGroup]] | None = None

    def note(self, commit: Instant, snapshot: Snapshot, stats: Sequence[WriteStat], superseded: Set[FileGroup]) -> None:
        """`superseded` are the groups that the commit rewrote or replaced."""
        self._last = commit, snapshot, stats, superseded

    def figures_after(self, commit: Instant) -> TableFigures | None:
        """Return None unless that commit is still the handle's last."""
        if (last := self._last) is None or last[0] != commit:
            return None
        _, snapshot, stats, superseded = last
        kept = (each for group, each in snapshot.slices_by_group.items() if each.logs and group not in superseded)
        sizes = [log.size for each in kept for log in each.logs_to_merge]
        sizes += [stat.size for stat in stats if stat.name.log_version is not None]
        return TableFigures(snapshot.schema, len(sizes), sum(sizes))
