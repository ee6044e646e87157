"""The checks: from a reading of a table, and what the last check remembered, to its status and its alerts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from lakewright.config.alerts import CHECKS, Check, Limits
from lakewright.config.project import ProjectConfig, TableConfig
from lakewright.control.syncs import SyncState
from lakewright.monitoring.formatting import format_size, one_line
from lakewright.monitoring.reading import Reading, Stored, Stuck
from lakewright.monitoring.schedules import at_the_latest, firings
from lakewright.monitoring.status import Alert, Memory, Spell, TableStatus, Verdict
from lakewright.text import counted, format_duration

_LEAST_STREAM_PATIENCE = timedelta(minutes=10)
_LEAST_LOG_AGE = timedelta(days=2)
_TIME_TO_RUN = timedelta(minutes=15)
# A pause explains why input waits, but one that was forgotten must come to light before the source drops that input.
_LONGEST_EXCUSE = timedelta(days=1)
_MOST_STUCK_NAMED = 10


class Fault(NamedTuple):
    cause: str
    remedy: str
    instant: str | None = None  # by default, the table's last write


@dataclass(frozen=True)
class Judgement:
    project: ProjectConfig
    table: TableConfig
    reading: Reading
    previous: TableStatus | None
    paused_by: str | None
    sync: SyncState | None = None  # if the table has a catalog, and the control database was asked

    @cached_property
    def status(self) -> TableStatus:
        kept = self.previous.checks if self.previous else {}
        verdicts = kept | {name: self._verdict(name, found, kept.get(name)) for name, found in self.faults.items()}
        stored = self.reading.stored
        return TableStatus(
            table=self.table.name,
            checked_at=self.reading.at,
            checks={name: verdicts[name] for name in self.table.checks if name in verdicts},
            figures=self._figures(),
            due=stored.health.needs if stored and not _is_barred(stored) else (),
            paused_by=self.paused_by,
            memory=self._memory,
        )

    @cached_property
    def faults(self) -> dict[Check, list[Fault]]:
        """By each check that could be made. One that passes has none."""
        faults: dict[Check, list[Fault]] = {"reachable": self._unreachable()}
        of_stored: dict[Check, Callable[[Stored], list[Fault]]] = {
            "stuck_instant": self._stuck,
            "compaction_backlog": self._backlog,
            "cleaning_overdue": self._uncleaned,
            "small_files": self._small_files,
            "quarantined_rows": self._quarantined,
            "outside_writer": self._unlocked,
        }
        if not self._table_error:
            stored = self.reading.stored
            faults |= {name: check(stored) if stored else [] for name, check in of_stored.items()}
        if not faults["reachable"]:
            faults |= {"freshness": self._stale(), "source_lag": self._lagging()}
        if self.sync or not self.table.catalog:
            faults["catalog_sync"] = self._unsynced(self.sync) if self.sync else []
        return faults | {name: [] for name in self._limits.ignore}

    def alerts(self) -> list[Alert]:
        return [
            Alert(name, self.subject, self.table.name, cause, remedy, self.reading.at, instant or self._last_write)
            for name, faults in self.faults.items()
            for cause, remedy, instant in faults
        ]

    def rollbacks(self) -> list[Alert]:
        """Those that no earlier check has reported."""
        name, before = self.table.name, self._before
        remedy = (
            "None of its rows was ever visible, and a source's rows are taken again. Find out why its process died. "
            "If it was a write from outside this project, run that again."
        )
        return [
            Alert(
                "rollback",
                self.subject,
                name,
                one_line(
                    f"The process of the {each.action} {each.target} died. The rollback {each.instant.requested} "
                    f"removed it, with {counted(each.files, 'file')}."
                ),
                remedy,
                self.reading.at,
                one_line(each.target),
            )
            for each in (self.reading.stored.rollbacks if self.reading.stored else ())
            if each.instant.last_time > (before.rollbacks_until or "")
            and each.instant.requested not in before.rollbacks_later
        ]

    @property
    def subject(self) -> str:
        return f"table {self.table.name}"

    def _unreachable(self) -> list[Fault]:
        causes = [f"The table cannot be read. {self._table_error}"] if self._table_error else []
        standings = self.reading.sources.items()
        causes += [f"Source {name!r} cannot be read. {each.error}" for name, each in standings if each.error]
        remedy = (
            "Check the address, the credentials and the server: `lakewright validate` tries them. "
            f"`lakewright doctor {self.table.name}` names damaged files."
        )
        return [Fault(one_line(" ".join(causes)), remedy)] if causes else []

    def _stuck(self, stored: Stored) -> list[Fault]:
        return [
            Fault(
                f"The {each.instant.action} {each.instant.requested} is still {each.instant.state} after "
                f"{format_duration(each.age)}, and "
                f"{'no process works' if each.is_abandoned else 'a process may work'} on it. "
                "It holds up cleaning and archival.",
                self._cure(each),
                each.instant.requested,
            )
            for each in stored.stuck[:_MOST_STUCK_NAMED]
        ]

    def _cure(self, stuck: Stuck) -> str:
        command = {"compaction": "compact", "clean": "clean"}.get(stuck.instant.action, "rollback")
        line = f"`lakewright {'rollback --outside' if stuck.is_outside else command} {self.table.name}`"
        return f"Run {line}." if stuck.is_abandoned else f"If its process hangs, end it, then run {line}."

    def _stale(self) -> list[Fault]:
        causes = [
            f"Source {name!r} holds {self._lag(name)}, and nothing was taken for "
            f"{format_duration(self.reading.at - spell.since)}."
            for name, spell in self._memory.waiting.items()
            if self._is_overdue("freshness", spell, self._limits.stale_after)
        ]
        name = self.table.name
        remedy = (
            f"The table is paused by {one_line(self.paused_by)}. `lakewright resume {name}` ends a pause by hand."
            if self.paused_by
            else f"See that Dagster's daemon is up, and read the last run. `lakewright ingest {name}` takes the input."
        )
        return [Fault(" ".join(causes), remedy)] if causes else []

    def _lagging(self) -> list[Fault]:
        causes = [
            f"Source {name!r} is {self._lag(name)} ahead, and has been over its limit of {self._most_lag(name):,} "
            f"for {format_duration(self.reading.at - spell.since)}."
            for name, spell in self._memory.lagging.items()
            if self._is_overdue("source_lag", spell, self._limits.lag_for or self._limits.stale_after)
        ]
        remedy = "Give the table a pool of its own, or its source larger batches. A passing backlog clears by itself."
        return [Fault(" ".join(causes), remedy)] if causes else []

    def _backlog(self, stored: Stored) -> list[Fault]:
        health, causes = stored.health, []
        oldest = self._limits.max_log_age or max(_LEAST_LOG_AGE, 2 * self.table.policy.compact_after)
        if health.read_optimized_age and health.read_optimized_age > oldest:
            causes.append(f"The read-optimized view is {format_duration(health.read_optimized_age)} behind.")
        if stored.most_log_bytes > self._limits.max_log_size:
            causes.append(f"One file slice has {format_size(stored.most_log_bytes)} of logs.")
        extent = f"Reads merge {counted(health.log_files, 'log file')}, {format_size(health.log_bytes)} in all."
        remedy = f"Run `lakewright compact {self.table.name}`. If it recurs, give its window more time."
        return [Fault(" ".join([*causes, extent]), remedy)] if causes else []

    def _uncleaned(self, stored: Stored) -> list[Fault]:
        spell, cleaning, health = self._memory.reclaimable, self.project.cleaning, stored.health
        if spell is None:
            return []
        limit = self._limits.clean_within or _two_turns(cleaning.cron, cleaning.timezone, spell.since)
        if (waited := self.reading.at - spell.since) <= limit:
            return []
        cause = (
            f"Cleaning would free {format_size(health.reclaimable_bytes)} in "
            f"{counted(health.reclaimable_files, 'file')}, the oldest of them "
            f"past the retention for {format_duration(waited)}."
        )
        return [Fault(cause, f"Run `lakewright clean {self.table.name}`, and see that the cleaning schedule is on.")]

    def _small_files(self, stored: Stored) -> list[Fault]:
        partition, most = stored.most_small_files
        if most <= max(1, self._limits.max_small_files):
            return []
        cause = f"The table has {counted(stored.health.small_files, 'small file')}"
        cause += f", {most:,} of them in partition {partition!r}." if partition else "."
        return [Fault(one_line(cause), f"Run `lakewright cluster {self.table.name}`, or put the table in a window.")]

    def _quarantined(self, stored: Stored) -> list[Fault]:
        if sum(stored.quarantined.values()) <= self._limits.max_quarantined:
            return []
        counts = (f"{counted(rows, 'row')} of source {name!r}" for name, rows in stored.quarantined.items() if rows)
        remedy = f"`lakewright quarantine {self.table.name}` shows why. Fix that, then add --replay, or else --drop."
        return [Fault(one_line(f"Set aside, and not in the table: {', '.join(counts)}."), remedy)]

    def _unlocked(self, stored: Stored) -> list[Fault]:
        other, name = stored.health.outside_writer, self.table.name
        hooks = (window.outside_writers for window in self.project.windows.values() if name in window.tables)
        is_stopped_for_us = not self.table.sources and any(each and each.covers(name) for each in hooks)
        return [Fault(other.problem, other.remedy)] if other and not is_stopped_for_us else []

    def _unsynced(self, sync: SyncState) -> list[Fault]:
        command, spell = f"`lakewright sync {self.table.name}`", self._memory.unsynced
        if sync.problem:
            cause = f"The last sync failed, so queries by name may miss partitions or columns. {sync.problem}"
            return [Fault(one_line(cause), f"Fix that. The sync is tried again by itself, or at once by {command}.")]
        if spell is None or (waited := self.reading.at - spell.since) <= _TIME_TO_RUN:
            return []
        return [Fault(f"A commit has waited for its sync for {format_duration(waited)}.", f"Run {command}.")]

    def _is_overdue(self, check: Check, spell: Spell, limit: timedelta | None) -> bool:
        """A pause stops the count, which begins again when it ends. It mends nothing that was failing already."""
        was_failing = self.previous is not None and check in self.previous.failing
        paused_at = spell.since if was_failing else self._memory.paused_at or spell.since
        since = max(spell.since, min(paused_at, spell.since + _LONGEST_EXCUSE))
        if limit is None and self.table.workload == "burst":
            limit = _two_turns(self.project.ingestion.cron, self.project.ingestion.timezone, since)
        return self.reading.at - since > (limit or max(_LEAST_STREAM_PATIENCE, 10 * self.table.commit_interval))

    def _lag(self, source: str) -> str:
        return counted(self.reading.sources[source].lag or 0, "file" if self.table.sources[source].files else "message")

    def _most_lag(self, source: str) -> int:
        return self._limits.max_lag_files if self.table.sources[source].files else self._limits.max_lag

    def _verdict(self, name: Check, faults: list[Fault], before: Verdict | None) -> Verdict:
        if faults:
            first = faults[0]
            cause = " ".join(each.cause for each in faults)
            verdict = Verdict(False, cause, first.remedy, first.instant, self.reading.at)
        else:
            cause = "Not checked, as `alerts.ignore` says." if name in self._limits.ignore else CHECKS[name]
            verdict = Verdict(True, cause, "", None, self.reading.at)
        is_same = before and (before.passed, before.instant) == (verdict.passed, verdict.instant)
        return replace(verdict, since=before.since) if before and is_same else verdict

    def _figures(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        if stored := self.reading.stored:
            health = stored.health
            figures = {
                "bytes": health.bytes,
                "file_groups": health.file_groups,
                "partitions": health.partitions,
                "log_files": health.log_files,
                "log_bytes": health.log_bytes,
                "log_age_seconds": round((health.read_optimized_age or timedelta(0)).total_seconds()),
                "small_files": health.small_files,
                "reclaimable_files": health.reclaimable_files,
                "reclaimable_bytes": health.reclaimable_bytes,
                "timeline_instants": health.timeline_length,
                "stuck_instants": len(health.stuck),
                "quarantined_rows": sum(stored.quarantined.values()),
            }
            if health.last_write_age is not None:
                figures["last_write_age_seconds"] = round(health.last_write_age.total_seconds())
        lags = [each.lag for each in self.reading.sources.values()]
        if lags and None not in lags:
            since = min((spell.since for spell in self._memory.waiting.values()), default=self.reading.at)
            figures["lag"] = sum(filter(None, lags))
            figures["waiting_seconds"] = round((self.reading.at - since).total_seconds())
        return figures

    @cached_property
    def _memory(self) -> Memory:
        now, before, stored = self.reading.at, self._before, self.reading.stored
        memory = replace(before, paused_at=now) if self.paused_by else before
        if self._table_error:
            return memory
        waiting, lagging = dict[str, Spell](), dict[str, Spell]()
        for name, standing in self.reading.sources.items():
            if standing.error:  # what was known of it still holds
                waiting |= {name: before.waiting[name]} if name in before.waiting else {}
                lagging |= {name: before.lagging[name]} if name in before.lagging else {}
            elif standing.lag:
                waiting[name] = _continued(before.waiting.get(name), Spell(now, standing.checkpoint))
                if standing.lag > self._most_lag(name):
                    lagging[name] = _continued(before.lagging.get(name), Spell(now))
        memory = replace(memory, waiting=waiting, lagging=lagging)
        if stored is None:
            return memory
        until = max(before.rollbacks_until or "", stored.rollbacks_until)
        return replace(
            memory,
            existed=before.existed or bool(stored.health.file_groups),  # a table whose first load fails is taken back
            last_write=stored.health.last_write.requested if stored.health.last_write else before.last_write,
            reclaimable=self._reclaimable(stored),
            unsynced=self._awaiting_sync(stored),
            rollbacks_until=until,
            rollbacks_later=tuple(e.instant.requested for e in stored.rollbacks if e.instant.last_time > until),
        )

    def _awaiting_sync(self, stored: Stored) -> Spell | None:
        if self.sync is None:
            return self._before.unsynced
        if (commit := stored.health.last_write) is None or self.sync.has_seen(commit.requested):
            return None
        return _continued(self._before.unsynced, Spell(self.reading.at, str(self.sync.synced_at)))

    def _reclaimable(self, stored: Stored) -> Spell | None:
        if stored.health.reclaimable_age is None:
            return None
        superseded, period = self.reading.at - stored.health.reclaimable_age, self.project.cleaning.retain
        # Under a count of commits or versions, nothing records when a file passed the retention.
        since = superseded + period if period else self.reading.at
        return _continued(self._before.reclaimable, Spell(since, f"{superseded.isoformat()} {period}"))

    @cached_property
    def _table_error(self) -> str | None:
        if self._before.existed and not (self.reading.stored or self.reading.error):
            return f"It is gone from {self.table.location}, where an earlier check found it."
        return self.reading.error

    @property
    def _last_write(self) -> str | None:
        return self._memory.last_write

    @property
    def _before(self) -> Memory:
        return self.previous.memory if self.previous else Memory()

    @cached_property
    def _limits(self) -> Limits:
        return self.project.alerts.limits(self.table.name)


def _is_barred(stored: Stored) -> bool:
    """A service that began now would be refused."""
    other = stored.health.outside_writer
    return other is not None and not other.instant.completed


def _continued(before: Spell | None, new: Spell) -> Spell:
    return before if before and before.mark == new.mark else new


def _two_turns(cron: str, timezone: str, since: datetime) -> timedelta:
    """How long it takes a schedule to have had two turns: one may fail for a passing cause."""
    *_, second = islice(firings(cron, timezone, since), 2)
    return at_the_latest(second, timezone) + _TIME_TO_RUN - since
