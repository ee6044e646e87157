"""The retention decides which file slices a table must keep, and which instants must stay on its active timeline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate

from lakewright.config.table import ServicePolicy
from lakewright.errors import ConfigError
from lakewright.format.instants import WRITE_ACTIONS, Instant, time_before
from lakewright.interop.checkpoints import checkpoint_commits
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline

_DEFAULT_PERIOD = timedelta(hours=24)


@dataclass(frozen=True, slots=True)
class Retention:
    """Keep the last so many `commits` readable, or every moment of the last `period`, or `versions` of each file.

    With none of them, it stands for the table's own retention.
    """

    commits: int | None = None
    period: timedelta | None = None
    versions: int | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.commits, self.period, self.versions)) > 1:
            raise ConfigError("Give only one of retain_commits, retain and retain_versions.")
        for name, count in (("retain_commits", self.commits), ("retain_versions", self.versions)):
            if count is not None and not (isinstance(count, int) and count >= 1):
                raise ConfigError(f"{name} is {count!r}, which would keep nothing. Give 1 or more.")
        if not isinstance(self.period, timedelta | None):
            raise ConfigError(f"The period to retain is {self.period!r}. Give a timedelta.")
        if self.period is not None and self.period <= timedelta(0):
            raise ConfigError(f"retain is {self.period!r}, which would keep nothing. Give a timedelta above zero.")

    @classmethod
    def of(cls, policy: ServicePolicy, given: "Retention | None" = None) -> "Retention":
        """Return the retention that is `given`, or else the policy's, or else the default."""
        stored = cls(policy.retain_commits, policy.retain, policy.retain_versions)
        return next((each for each in (given, stored) if each and each != cls()), cls(period=_DEFAULT_PERIOD))

    @property
    def hudi_policy(self) -> str:
        if self.versions:
            return "KEEP_LATEST_FILE_VERSIONS"
        return "KEEP_LATEST_BY_HOURS" if self.period else "KEEP_LATEST_COMMITS"


class RetentionCutoff:
    """A cutoff applies a retention to a table. A slice may go once its successor completed by `time`."""

    def __init__(self, snapshot: Snapshot, retention: Retention, now: datetime) -> None:
        self._timeline = timeline = snapshot.timeline
        self._claimed, self._versions = snapshot.claimed_groups, retention.versions or 1
        self._savepoints = [(time, timeline.completion_of(time)) for time in timeline.savepoints]
        if retention.period:
            time = time_before(now, retention.period, snapshot.properties.zone)
        elif retention.versions:
            time = max(timeline.latest, _completion_of_last(timeline, 1))
        else:
            assert retention.commits
            time = _completion_of_last(timeline, retention.commits)
        # A running write may still read whatever was current when it began.
        self.time = min([time, *(instant.requested for instant in timeline.pending(*WRITE_ACTIONS))])

    @property
    def last_commit(self) -> str | None:
        """This is the last commit to complete by the cutoff. No earlier one need stay readable."""
        past = self._timeline.with_archive_since(self.time)
        return max((time for time in past.commits if past.shown_from(time) <= self.time), default=None)

    def obsolete_slices(self, slices: Sequence[FileSlice], replaced_at: str | None) -> Iterator[tuple[FileSlice, str]]:
        """Yield those of a group's slices that may go, oldest first, each with the commit that superseded it."""
        if not slices or slices[0].group in self._claimed:
            return
        successors = [later.instant for later in slices[1:]]
        ends = [*successors, replaced_at] if replaced_at else successors[: max(0, len(slices) - self._versions)]
        for file_slice, end in zip(slices, ends, strict=False):
            if self._timeline.shown_from(end) <= self.time and not self._has_savepoint(file_slice.instant, end):
                yield file_slice, end

    def _has_savepoint(self, start: str, end: str) -> bool:
        """Both orders count, since time travel goes by requested times and a restore by completion."""
        completion_of = self._timeline.completion_of
        return any(
            start <= requested < end or completion_of(start) <= completed < completion_of(end)
            for requested, completed in self._savepoints
        )


def _completion_of_last(timeline: Timeline, count: int) -> str:
    """Return when the commit that is `count` from the end completed, or empty text if there are fewer."""
    commits = set(map(timeline.shown_from, timeline.commits))
    if len(commits) < count:
        commits |= {each.last_time for each in timeline.archive.last_commits(count) if not timeline.get(each.requested)}
    return sorted(commits)[-count] if len(commits) >= count else ""


@dataclass(frozen=True, slots=True)
class ArchivalPlan:
    instants: tuple[Instant, ...]
    held_by: str | None


def plan_archival(snapshot: Snapshot, keep_commits: int, compacted_to: str = "~") -> ArchivalPlan:
    """Choose the oldest instants that may leave. Those from `compacted_to` on have logs in the metadata table."""
    timeline = snapshot.timeline
    kept = timeline.by_completion[-keep_commits:]
    if len(timeline.commits) <= keep_commits:
        return ArchivalPlan((), None)
    wanted = min(commit.requested for commit in kept)
    logged = (each.requested for each in timeline.instants if each.last_time >= compacted_to)
    waiting = ((time, "The metadata table cannot be compacted yet.") for time in logged)
    limit, held_by = min([(wanted, ""), *_obstacles(snapshot), *waiting])
    # The active timeline must start with a commit: whatever is older than that counts as committed.
    limit = max((time for time in timeline.commits if time <= limit), default="")
    older = [instant for instant in timeline.instants if instant.requested < limit]
    # All that goes must have completed before any that stays, and before any pending write began, which may yet
    # have to be checked against it.
    staying = list(accumulate((instant.last_time for instant in reversed(timeline.instants)), min))[::-1]
    going = accumulate((instant.last_time for instant in older), max)
    count = max((number + 1 for number, last in enumerate(going) if last < staying[number + 1]), default=0)
    return ArchivalPlan(tuple(older[:count]), held_by or None)


def _obstacles(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    """Yield each time that must stay on the active timeline, with the reason.

    To Hudi, a file older than the active timeline is committed, and no group is replaced by a commit that has left it.
    """
    timeline = snapshot.timeline
    for each in timeline.pending():
        yield each.requested, f"The {each.action} {each.requested} has not completed."
    for time in timeline.savepoints:
        yield time, f"The commit {time} has a savepoint."
    # A stream of another engine's may keep its place under a key that we do not know, and so do not repeat.
    for commit in reversed(timeline.by_completion):
        if (metadata := timeline.metadata(commit)).extra_metadata or not metadata.is_service:
            yield commit.requested, f"The commit {commit.requested} is the last that can hold a stream's checkpoint."
            break
    for time in checkpoint_commits(timeline):
        yield time, f"The commit {time} is the last that has another engine's checkpoint."
    for stored, replaced_at in snapshot.stored_groups():
        if stored and replaced_at:
            yield replaced_at, f"The files that {replaced_at} replaced wait for a cleaning."
    for file in snapshot.inventory.uncommitted:
        if file.instant >= timeline.start and not timeline.get(file.instant):
            yield file.instant, f"The file {file.path} belongs to no commit, and Hudi would take it for one's."
