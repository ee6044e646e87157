"""Spark misses a log that follows an uncommitted base file in its group. These rules keep every log clear of one.

A write may rewrite a file that it sees small at any time, so nobody logs to one while that may go on.
A large file or a bucket is rewritten only under the lock, so whoever commits a log can see the base file in its way.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from itertools import chain

from lakewright.commit.conflicts import conflict
from lakewright.execution.grouping import group_by
from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.format.commits import WriteStat
from lakewright.snapshot.files import DataFile, FileSlice, data_files
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline

LARGE_FILE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class LogVisibility:
    """These are the rules for one write, which began from `snapshot`."""

    snapshot: Snapshot

    def allows_a_log(self, file_slice: FileSlice) -> bool:
        has_logs = self.snapshot.contract.type == "merge_on_read"
        return has_logs and not self._is_at_risk(file_slice, self._running, self.snapshot.uncommitted_files)

    def may_get_a_pending_log(self, file_slice: FileSlice) -> bool:
        """A pending write that began before a write made the slice would conflict with that one if it logged there."""
        timeline = self.snapshot.timeline
        maker = timeline.commits.get(file_slice.instant)
        is_of_a_write = maker is not None and maker.action == "deltacommit" and file_slice.base is not None
        return any(not is_of_a_write or write.requested > file_slice.instant for write in timeline.unfinished_writes)

    def needs_the_lock(self, rewritten: FileSlice) -> bool:
        return self.snapshot.contract.type == "merge_on_read" and not self._is_small(rewritten)

    def refuse_hidden_logs(self, instant: str, written: Sequence[WriteStat], now: Timeline) -> None:
        """Apply the rule of `allows_a_log` to what has happened meanwhile. Call it under the lock."""
        others = _may_be_running(now, discarded_after=instant) - {instant}
        logged = {FileGroup(stat.partition, stat.name.file_id) for stat in written if stat.name.log_version is not None}
        if not others or not logged or not self._writes_rewrite:
            return
        if max(others) > instant:
            self._refuse_compacted(logged, now)
        slices = [each for each in self.snapshot.latest_slices if each.group in logged and self._is_rewritable(each)]
        folders = sorted({each.partition for each in slices if not self._is_small(each)})
        listings = Executor(now.storage.parallel_calls).stream(lambda f: data_files(f, now.storage.list(f)), folders)
        listed = group_by(chain.from_iterable(listings), lambda file: file.partition)
        if any(self._is_at_risk(each, others, lambda folder: listed.get(folder, ())) for each in slices):
            raise conflict(now, None, "began that may rewrite a file that it logs to")

    def _refuse_compacted(self, logged: Set[FileGroup], now: Timeline) -> None:
        """A later write may have seen those groups as small, and free to be rewritten."""
        began, pending = self.snapshot.timeline, {each.requested for each in now.pending("compaction")}
        for planned in began.pending("compaction"):
            if planned.requested not in pending and not logged.isdisjoint(began.planned_groups(planned)):
                raise conflict(now, planned, "left a file that it logs to, and that a later write may rewrite")

    @lazy
    def _running(self) -> set[str]:
        return _may_be_running(self.snapshot.timeline)

    @property
    def _writes_rewrite(self) -> bool:
        return self.snapshot.contract.concurrency == "optimistic"

    @lazy
    def _compacting(self) -> frozenset[FileGroup]:
        """These groups are in a compaction, or in a log compaction that no write can revoke."""
        timeline = self.snapshot.timeline
        joins = (each for each in timeline.pending("logcompaction") if not timeline.is_revocable(each))
        return frozenset().union(*map(timeline.planned_groups, [*timeline.pending("compaction"), *joins]))

    def _is_rewritable(self, file_slice: FileSlice) -> bool:
        """No write rewrites a bucket's logs. A log that follows a compaction's plan goes to the slice that it makes."""
        is_spared = file_slice.logs and (self.snapshot.contract.buckets or file_slice.group in self._compacting)
        return self._writes_rewrite and not is_spared

    def _is_at_risk(
        self, file_slice: FileSlice, running: Set[str], files_in: Callable[[str], Iterable[DataFile]]
    ) -> bool:
        if not self._is_rewritable(file_slice):
            return False
        if any(self._may_rewrite(write, file_slice) for write in running):
            return True
        bases = (file for file in files_in(file_slice.partition) if not file.is_log)
        return any(base.parsed.file_id == file_slice.file_id and base.instant > file_slice.instant for base in bases)

    def _may_rewrite(self, write: str, file_slice: FileSlice) -> bool:
        if write < file_slice.instant or self.snapshot.contract.buckets:
            return False
        if self._is_small(file_slice):
            return True
        # It may have been small when that write began.
        began = Moment(self.snapshot.timeline, completed_by=(write, ""))
        seen = self.snapshot.inventory.slices(file_slice.group, began)[-1:]
        return any(map(self._is_small, seen))

    def _is_small(self, file_slice: FileSlice) -> bool:
        return file_slice.size < LARGE_FILE_BYTES and not self.snapshot.contract.buckets


def _may_be_running(timeline: Timeline, discarded_after: str = "") -> set[str]:
    """A write that a rollback or a restore has discarded learns of it only when it tries to commit."""
    undoings = (i for i in timeline.instants if i.action in ("rollback", "restore") and i.requested > discarded_after)
    return {write.requested for write in timeline.unfinished_writes}.union(*map(timeline.undone_by, undoings))
