"""This module builds the metadata of every commit that writes data files, whether a write's or a service's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from lakewright.commit.transaction import Transaction
from lakewright.format import records
from lakewright.format.commits import ExtraMetadata, WriteStat, commit_record
from lakewright.format.instants import AFTER_EVERY_TIME, SERVICE_OPERATIONS, CommitSummary, Instant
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
        transaction = self.transaction
        fixed_completion = now.dialect.fixed_completion(transaction.instant.requested)
        record = commit_record(
            self.summary,
            self.stats,
            extra_metadata=self._extra_metadata(now, fixed_completion or AFTER_EVERY_TIME),
            avro_schema=self.avro_schema or transaction.snapshot.at(Moment(now)).avro_schema,
            replaced=self.replaced,
            is_first=not now.commits and self.summary.operation not in SERVICE_OPERATIONS,
            # Where the timeline will not say when the commit became visible, its metadata does.
            completed=transaction.committer.present_time(now) if fixed_completion else "",
        )
        return now.dialect.encode_commit(records.COMMIT if self.replaced is None else records.REPLACE, record)

    def _extra_metadata(self, now: Timeline, sorts_at: str) -> ExtraMetadata:
        """A commit builds on the last one that sorts before it, which in version 6 may not be the newest."""
        other_engines, instant = self.transaction.committer.other_engines, self.transaction.instant.requested
        extra = other_engines.carry_forward(now.extra_metadata_at(sorts_at), now, instant)
        for contribute in self.contributions:
            extra = contribute(extra, now)
        return extra
