"""A timeline view has what a task on another machine needs, in a size that does not grow with the table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

from lakewright.execution.lazy import lazy
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage


@dataclass(frozen=True)
class TimelineView:
    """The view knows the commits that the names of some files tell of.

    Only another engine's log, column ids or damage raise other questions. For those it loads the timeline.
    """

    storage: Storage
    version: int
    latest: str
    committed: frozenset[str]
    uncommitted: frozenset[str]

    @classmethod
    def of(cls, timeline: Timeline, slices: Iterable[FileSlice]) -> Timeline:
        times = {time for each in slices for log in each.logs for time in (log.instant, *log.notes.joins)}
        committed = frozenset(filter(timeline.is_committed, times))
        uncommitted = frozenset(each.requested for each in timeline.pending()) | (times - committed)
        return cast(Timeline, cls(timeline.storage, timeline.version, timeline.latest, committed, uncommitted))

    def is_committed(self, time: str) -> bool:
        """Answer as of the time of the view, whatever has completed since."""
        if time in self.committed or time in self.uncommitted or time > self.latest:
            return time in self.committed
        return self._whole.is_committed(time)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as pickle asks, of an object that has no fields yet
            raise AttributeError(name)
        return getattr(self._whole, name)

    @lazy
    def _whole(self) -> Timeline:
        return Timeline.load(self.storage, self.version)
