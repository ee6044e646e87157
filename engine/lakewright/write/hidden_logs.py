"""Spark misses a log that follows an uncommitted base file in its group. These rules keep every log clear of one.

A write may rewrite a small file that has no logs at any time, so nobody logs to one while another write is pending.
A large file or a bucket is rewritten only under the lock, so whoever commits a log can see the base file in its way.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from lakewright.commit.conflicts import conflict
from lakewright.errors import WriteConflictError
from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.format.commits import WriteStat
from lakewright.format.instants import Instant
from lakewright.snapshot.files import DataFile, FileSlice, data_files
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup, Timeline

LARGE_FILE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class LogGuard:
    """For one write, which began from `snapshot`."""

    snapshot: Snapshot

    def allows_a_log(self, file_slice: FileSlice) -> bool:
        if self.snapshot.contract.type == "copy_on_write":
            return False
        return not self._hider(file_slice, self.snapshot.timeline.unfinished_writes, self._uncommitted)

    def require_the_lock_for(self, rewritten: Iterable[FileSlice]) -> None:
        """Call it only without the lock. The write is then redone with it."""
        if self.snapshot.contract.type == "merge_on_read" and not all(map(self._is_small, rewritten)):
            raise WriteConflictError(f"This write must hold the lock of {self.snapshot.storage.location} throughout.")

    def refuse_hidden_logs(self, instant: str, written: Sequence[WriteStat], now: Timeline) -> None:
        """As `allows_a_log`, for what other writes have done meanwhile. Call it under the lock."""
        others = [write for write in now.unfinished_writes if write.requested != instant]
        logged = {FileGroup(stat.partition, stat.name.file_id) for stat in written if stat.name.log_version is not None}
        if not others or not logged:
            return
        exposed = [each for each in self.snapshot.latest_slices if each.group in logged and self._is_exposed(each)]
        folders = sorted({each.partition for each in exposed if not self._is_small(each)})
        listings = Executor(now.storage.parallel_calls).stream(lambda f: data_files(f, now.storage.list(f)), folders)
        bases = _base_files(chain.from_iterable(listings))
        for file_slice in exposed:
            if theirs := self._hider(file_slice, others, bases):
                raise conflict(now, theirs, "began to rewrite, or may rewrite, a file that it logs to")

    @lazy
    def _uncommitted(self) -> set[tuple[FileGroup, str]]:
        return _base_files(self.snapshot.inventory.uncommitted)

    def _hider(
        self, file_slice: FileSlice, pending: Sequence[Instant], bases: set[tuple[FileGroup, str]]
    ) -> Instant | None:
        later = (write for write in pending if self._is_exposed(file_slice) and write.requested >= file_slice.instant)
        return next((w for w in later if self._is_small(file_slice) or (file_slice.group, w.requested) in bases), None)

    def _is_exposed(self, file_slice: FileSlice) -> bool:
        """Whether any write may rewrite it."""
        return not file_slice.logs and self.snapshot.contract.concurrency == "optimistic"

    def _is_small(self, file_slice: FileSlice) -> bool:
        return file_slice.size < LARGE_FILE_BYTES and not self.snapshot.contract.buckets


def _base_files(files: Iterable[DataFile]) -> set[tuple[FileGroup, str]]:
    return {(file.group, file.instant) for file in files if not file.is_log}
