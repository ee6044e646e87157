"""This module builds the metadata of every commit that writes data files, whether a write's or a service's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from lakewright.commit.transaction import Transaction
from lakewright.format import records
from lakewright.format.commits import ExtraMetadata, WriteStat, commit_record
from lakewright.format.instants import SERVICE_OPERATIONS, CommitSummary, Instant
from lakewright.snapshot.timeline import FileGroup, Moment, Timeline

# A check raises if the commit may not complete on the timeline as it is now.
Check = Callable[[Timeline], object]
# A contribution returns the extra metadata with its own part changed. It may write the side files that it names there.
Contribution = Callable[[ExtraMetadata, Timeline], ExtraMetadata]


@dataclass
class CommitBuilder:
    """This completes a transaction. Under the lock it runs all the checks, then all the contributions, each in order.

    They all run again if the lock is lost. Whatever no contribution changes is carried forward from the last commit.
    """

    transaction: Transaction
    summary: CommitSummary  # its files and bytes are counted here
    stats: Sequence[WriteStat]
    avro_schema: str | None = None  # None repeats the schema that the table has at the moment of the commit
    replaced: Sequence[FileGroup] | None = None  # anything but None makes a replace commit
    checks: list[Check] = field(default_factory=list)
    contributions: list[Contribution] = field(default_factory=list)

    def commit(self) -> Instant:
        """Return the completed instant, with its summary."""
        size = sum(stat.size for stat in self.stats)
        summary = replace(self.summary, files_written=len(self.stats), bytes_written=size)
        return replace(self.transaction.complete(self._check_and_encode), summary=summary)

    def _check_and_encode(self, now: Timeline) -> bytes:
        for check in self.checks:
            check(now)
        committer, instant = self.transaction.committer, self.transaction.instant.requested
        # A commit builds on the last one that sorts before it, which in version 6 may not be the newest.
        sorts_at = now.dialect.fixed_completion(instant)
        extra = now.extra_metadata_at(sorts_at) if sorts_at else now.extra_metadata
        extra = committer.other_engines.carry_forward(extra, now, instant)
        for contribute in self.contributions:
            extra = contribute(extra, now)
        schema = self.avro_schema or self.transaction.snapshot.at(Moment(now)).avro_schema
        is_first = not now.commits and self.summary.operation not in SERVICE_OPERATIONS
        # Where the timeline will not say when the commit became visible, its metadata does.
        completed = committer.present_time(now) if sorts_at else ""
        record = commit_record(self.summary, self.stats, schema, extra, self.replaced, is_first, completed)
        return now.dialect.encode_commit(records.COMMIT if self.replaced is None else records.REPLACE, record)
