"""Expiry drops the partitions that are past their time to live, by their last write or by their date."""

from collections.abc import Set
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa
from rich.filesize import decimal as readable_size

from lakewright.config.table import PartitionAge, PartitionField, ServicePolicy, TableContract
from lakewright.errors import ConfigError
from lakewright.execution.grouping import group_by
from lakewright.format.instants import Instant, format_time, time_before
from lakewright.schema.partitions import TIME_FOLDERS
from lakewright.services.service import BENEFIT_PER_FILE, Due, Service, first_few, plan_and_lock, verb
from lakewright.services.state import TableState
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import FileGroup
from lakewright.text import counted
from lakewright.write.writer import Writer


@dataclass(frozen=True, slots=True)
class ExpiryReport:
    """This names the partitions that were dropped, or would be. Their files stay until a cleaning."""

    instant: Instant | None = None
    dry_run: bool = False
    partitions: tuple[str, ...] = ()
    files: int = 0
    bytes: int = 0


@dataclass
class Expiry(Service[ExpiryReport]):
    """Drop the partitions whose `last_write`, or whose `date`, lies more than `ttl` back; by default, the policy's."""

    ttl: timedelta | str | None = None
    _: KW_ONLY
    by: PartitionAge | None = None

    def __post_init__(self) -> None:
        self._policy = self.policy_with(partition_ttl=self.ttl, partition_ttl_by=self.by)
        super().__post_init__()

    @classmethod
    def due(cls, state: TableState, taken: Set[FileGroup]) -> Due | None:
        if not (slices := _expired_slices(state.snapshot, state.policy, state.now)):
            return None
        reason = f"{counted(len({each.partition for each in slices}), 'partition')} past `partition_ttl`"
        benefit = sum(each.size + BENEFIT_PER_FILE for each in slices)
        return Due(reason, benefit, len(slices), groups={each.group for each in slices})

    def plan(self) -> ExpiryReport:
        return _dry_run_report(self._select(self.committer.snapshot()) if self._policy.partition_ttl else [])

    def execute(self) -> ExpiryReport:
        if not self._policy.partition_ttl:
            return ExpiryReport()
        with plan_and_lock(self.committer, self._select) as (_, slices):
            if not slices:
                return ExpiryReport()
            # A drop is not retried, since the write that it lost to may have made a partition young again.
            report, writer = _dry_run_report(slices), Writer(self.committer)
            return replace(report, instant=writer.attempt(writer.partition_delete(report.partitions)), dry_run=False)

    @classmethod
    def describe(cls, report: ExpiryReport) -> list[str]:
        if not report.partitions:
            return ["no partition has expired"]
        dropped = f"{verb(report, 'drop', 'dropped')} {counted(len(report.partitions), 'partition')}"
        return [f"{dropped} ({readable_size(report.bytes)}): {first_few(report.partitions)}"]

    def _select(self, snapshot: Snapshot) -> list[FileSlice]:
        return _expired_slices(snapshot, self._policy, self.context.clock.now())


def _dry_run_report(slices: list[FileSlice]) -> ExpiryReport:
    partitions, files = tuple(sorted({each.partition for each in slices})), sum(len(each.files) for each in slices)
    return ExpiryReport(None, True, partitions, files, sum(each.size for each in slices))


def _expired_slices(snapshot: Snapshot, policy: ServicePolicy, now: datetime) -> list[FileSlice]:
    if not (ttl := policy.partition_ttl):
        return []
    date_field = date_partition_field(snapshot.schema, snapshot.contract, policy.partition_ttl_by)
    keeps_buckets = snapshot.contract.concurrency == "non_blocking"  # A dropped partition stays, with empty files.
    partitions = group_by(snapshot.file_slices, lambda each: each.partition)

    def has_expired(path: str, slices: list[FileSlice]) -> bool:
        if all(each.base and each.base.notes.is_empty and not each.logs for each in slices) and keeps_buckets:
            return False
        if date_field is None:
            return max(each.last_write for each in slices) < time_before(now, ttl, snapshot.properties.zone)
        end = _period_end(snapshot.properties.partitioning.values(path).get(date_field.name) or "", date_field.unit)
        return end is not None and format_time(end) <= time_before(now, ttl)

    return [each for path, slices in partitions.items() if has_expired(path, slices) for each in slices]


def date_partition_field(schema: pa.Schema | None, contract: TableContract, by: PartitionAge) -> PartitionField | None:
    """Find what gives a partition's date: the finest part of a time, else the one column of times, or of text."""
    if not (fields := contract.partition_fields):
        raise ConfigError("The table has no partitions, so `partition_ttl` would keep nothing. Leave it out.")
    if by != "date" or schema is None:
        return None
    types = {field: schema.field(field.column).type for field in fields}
    times = [field for field in fields if pa.types.is_temporal(types[field])]
    candidates = times or [field for field in fields if pa.types.is_string(types[field])]
    if len({field.column for field in candidates}) != 1:
        raise ConfigError(
            f"partition_ttl_by 'date' needs one partition column of dates or times, but the table is partitioned by "
            f"{', '.join(contract.partition_by)}. Use 'last_write'."
        )
    return min(candidates, key=lambda field: TIME_FOLDERS[field.unit].longest if field.unit else timedelta(0))


def _period_end(folder: str, unit: str | None) -> datetime | None:
    """Return when the period that a folder names is over, in UTC, or None if the folder names no date."""
    for name in [unit] if unit else ["day", "month", "hour"]:
        with suppress(ValueError, OverflowError):
            start = datetime.strptime(folder, TIME_FOLDERS[name].strftime).replace(tzinfo=UTC)
            end = start + TIME_FOLDERS[name].longest
            return end.replace(day=1) if name in ("year", "month") else end
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(folder)
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        return time if ":" in folder else time + timedelta(days=1)
    return None
