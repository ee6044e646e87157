"""This decides whether a write may still complete after what reached the timeline meanwhile. `write` compares keys."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass

from lakewright.commit.cleanup import rollback_plan
from lakewright.commit.committer import Committer
from lakewright.commit.ownership import is_abandoned
from lakewright.errors import BusyError, WriteConflictError
from lakewright.format.file_names import DataFileName, bucket_of
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline


@dataclass(frozen=True)
class WriteSet:
    """This holds what a write changes. `snapshot` is the one it began from, with the schema it will record."""

    instant: str
    snapshot: Snapshot
    groups: Set[FileGroup]
    replaces: Callable[[str], bool] | None
    blocking: bool  # whether it needs its file groups to itself
    rewritten: Set[FileGroup] = frozenset()  # those of its groups that get a new base file

    def concurrent_writes(self, now: Timeline) -> list[Instant]:
        """Return the commits of rows that completed meanwhile. Raise if more than their keys may conflict."""
        began, writes = self.snapshot.timeline, []
        sorts_at = now.dialect.fixed_completion(self.instant)
        for theirs in now.instants:
            if began.knows(theirs):
                continue
            # Each commit must build on all those that sort before it.
            if sorts_at and theirs.requested > sorts_at and theirs.requested in now.commits:
                raise conflict(now, theirs, "began later and completed first")
            if service := _service_operation(now, theirs):
                if self._conflicts_with_service(now, theirs, service, is_new=not began.get(theirs.requested)):
                    raise conflict(now, theirs, "took one of its file groups")
            elif theirs.requested in now.commits:
                if reason := self._conflict_with_write(now, theirs):
                    raise conflict(now, theirs, reason)
                writes.append(theirs)
        return writes

    def revoke_services(self, committer: Committer, now: Timeline) -> None:
        """Revoke our clusterings of these groups, and our log compactions of those that are rewritten.

        Any engine could otherwise finish one, and lose this write.
        """
        plans = now.pending("clustering", "replacecommit")
        in_the_way = [each for each in plans if self._overlaps(now.planned_groups(each))]
        for theirs in (each for each in in_the_way if not now.is_revocable(each)):
            raise BusyError(
                f"The clustering {theirs.requested} of {now.storage.location} is rewriting files that this write "
                "changes. None of this write is visible; let the clustering finish, then run it again. If its job has "
                "ended for good, run `lakewright rollback --outside`."
            )
        in_the_way += (each for each in now.pending("logcompaction") if self.rewritten & now.planned_groups(each))
        for theirs in (each for each in in_the_way if not now.rollbacks_of(each.requested)):
            rollback = Instant(committer.next_time(now), "rollback")
            plan = rollback_plan(now, theirs, gave_way=not is_abandoned(now, theirs))
            committer.publish(now.path_of(rollback), plan)

    def _conflicts_with_service(self, now: Timeline, theirs: Instant, service: str, is_new: bool) -> bool:
        if service == "cluster":
            if theirs.state != "completed":
                return False
            replaced = list(map(FileGroup._make, now.metadata(theirs).replaced))
            return self._overlaps(replaced) or any(self.replaces and self.replaces(g.partition) for g in replaced)
        # A joined log goes to the newest slice that began before it completed, where its old rows would win.
        if service == "log_compact" and theirs.completed and self.rewritten & now.planned_groups(theirs):
            return True
        # One planned before we began is no conflict: our logs follow what it makes. A later one's log would hide ours.
        return is_new and (self.blocking or service == "log_compact") and self._overlaps(now.planned_groups(theirs))

    def _conflict_with_write(self, now: Timeline, theirs: Instant) -> str | None:
        """Return why another write's commit conflicts with this one, if it does."""
        commit = now.metadata(theirs)
        if theirs.action == "replacecommit":
            return "replaced files"
        if commit.avro_schema not in (None, self.snapshot.avro_schema):
            return "recorded another schema"
        if self.replaces and any(self.replaces(file.partition) for file in commit.files):
            return "wrote to a partition that it replaces"
        names = ((file.partition, DataFileName.parse(file.name)) for file in commit.files)
        if self.blocking and self._overlaps(FileGroup(partition, name.file_id) for partition, name in names if name):
            return "changed one of its file groups"
        return None

    def _overlaps(self, groups: Iterable[FileGroup]) -> bool:
        def identity(group: FileGroup) -> tuple[str, object]:
            # Two new groups for one bucket would have different ids.
            return (group.partition, bucket_of(group.file_id)) if self.snapshot.contract.buckets else group

        return not set(map(identity, self.groups)).isdisjoint(map(identity, groups))


def conflict(now: Timeline, theirs: Instant | None, reason: str) -> WriteConflictError:
    """Make the error that has a write tried again. `theirs` is the instant in its way, if that is known."""
    other = f"the {theirs.action} {theirs.requested}" if theirs else "another"
    return WriteConflictError(
        f"During this write to {now.storage.location}, {other} {reason}. None of this write is visible; run it again."
    )


def compactions_after(timeline: Timeline, time: str) -> list[Instant]:
    later = (each for each in timeline.instants if each.requested > time)
    return [each for each in later if _service_operation(timeline, each) in ("compact", "log_compact")]


def _service_operation(timeline: Timeline, instant: Instant) -> str | None:
    """Return the instant's operation, if it only moves rows between files."""
    if instant.requested in timeline.commits:
        commit = timeline.metadata(instant)
        return commit.summary.operation if commit.is_service else None
    if instant.action == "replacecommit" and instant not in timeline.unfinished_writes:
        return "cluster"
    return {"compaction": "compact", "logcompaction": "log_compact", "clustering": "cluster"}.get(instant.action)
