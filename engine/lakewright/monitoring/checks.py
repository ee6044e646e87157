"""The checks turn an observation of a table, and the state that the last check left, into a status and alerts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from lakewright.config.alerts import CHECKS, Check
from lakewright.config.project import ProjectConfig, TableConfig
from lakewright.config.services import service_that_settles
from lakewright.control.ledger import Run
from lakewright.control.syncs import SyncState
from lakewright.monitoring.formatting import format_size, one_line
from lakewright.monitoring.probe import Observation, TableFacts
from lakewright.monitoring.schedules import firings, latest_occurrence
from lakewright.monitoring.status import Alert, CheckResult, CheckState, Streak, TableStatus
from lakewright.services.service import first_few
from lakewright.text import counted, format_duration

_MIN_STREAM_STALENESS = timedelta(minutes=10)
_MIN_LOG_AGE_LIMIT = timedelta(days=2)
_TIME_TO_RUN = timedelta(minutes=15)
# A pause explains why input waits, but one that was forgotten must come to light before the source drops that input.
_MAX_PAUSE_ALLOWANCE = timedelta(days=1)
_MAX_STUCK_NAMED = _MAX_COLUMNS_NAMED = 10


class Finding(NamedTuple):
    cause: str
    remedy: str
    instant: str | None = None  # by default, the table's last write


@dataclass
class Evaluation:
    """An evaluation applies every check to one observation. It is pure: it reads and stores nothing."""

    project: ProjectConfig
    table: TableConfig
    observation: Observation
    previous: TableStatus | None
    paused_by: str | None
    sync: SyncState | None = None  # if the table has a catalog, and the control database was asked
    failures: Mapping[str, Run | None] | None = None  # of the sources that have input, if it was asked

    def __post_init__(self) -> None:
        self.subject = f"table {self.table.name}"
        self._now, self._facts = self.observation.at, self.observation.facts
        self._limits = self.project.alerts.limits(self.table.name)
        self._previous_state = self.previous.memory if self.previous else CheckState()
        self._table_error = self.observation.error
        if self._previous_state.existed and not (self._facts or self._table_error):
            self._table_error = f"It is gone from {self.table.location}, where an earlier check found it."
        self._next_state = self._update_state()
        self.findings = self._run_checks()
        self.status = self._status()

    def _status(self) -> TableStatus:
        earlier, facts = self.previous.checks if self.previous else {}, self._facts
        results = earlier | {name: self._result(name, earlier.get(name)) for name in self.findings}
        # While another engine is writing without the lock, a service would be refused.
        other = facts.health.outside_writer if facts else None
        is_blocked = other is not None and not other.instant.completed
        return TableStatus(
            table=self.table.name,
            checked_at=self._now,
            checks={name: results[name] for name in self.table.checks if name in results},
            figures=self._figures(),
            due=facts.health.needs if facts and not is_blocked else (),
            paused_by=self.paused_by,
            memory=self._next_state,
        )

    def _run_checks(self) -> dict[Check, list[Finding]]:
        """Map each check that could be made to what it found wrong. A check that passes has an empty list."""
        findings: dict[Check, list[Finding]] = {"reachable": self._check_reachable()}
        table_checks: dict[Check, Callable[[TableFacts], list[Finding]]] = {
            "stuck_instant": self._check_stuck_instants,
            "compaction_backlog": self._check_compaction_backlog,
            "cleaning_overdue": self._check_cleaning,
            "small_files": self._check_small_files,
            "quarantined_rows": self._check_quarantine,
            "vanished_columns": self._check_vanished_columns,
            "log_gaps": self._check_log_gaps,
            "outside_writer": self._check_outside_writer,
        }
        if not self._table_error:
            findings |= {name: check(self._facts) if self._facts else [] for name, check in table_checks.items()}
        if not findings["reachable"]:
            findings |= {"freshness": self._check_freshness(), "source_lag": self._check_source_lag()}
        findings["drift"] = self._check_drift()
        if self.sync or not self.table.catalog:
            findings["catalog_sync"] = self._check_catalog_sync(self.sync) if self.sync else []
        return findings | {name: [] for name in self._limits.ignore}

    def alerts(self) -> list[Alert]:
        last_write = self._next_state.last_write
        return [
            Alert(name, self.subject, self.table.name, cause, remedy, self._now, instant or last_write)
            for name, findings in self.findings.items()
            for cause, remedy, instant in findings
        ]

    def rollback_alerts(self) -> Iterator[Alert]:
        """Yield an alert for each rollback that no earlier check has reported."""
        before = self._previous_state
        remedy = (
            "None of its rows was ever visible, and a source's rows are taken again. Find out why its process died. "
            "If it was a write from outside this project, run that again."
        )
        for instant, target, action, files, lost_at in self._facts.rollbacks if self._facts else ():
            is_new = instant.last_time > (before.rollbacks_until or "")
            if is_new and instant.requested not in before.rollbacks_later and not lost_at:
                removal = f"The rollback {instant.requested} removed it, with {counted(files, 'file')}."
                cause = one_line(f"The process of the {action} {target} died. {removal}")
                yield Alert("rollback", self.subject, self.table.name, cause, remedy, self._now, one_line(target))

    def stray_alerts(self) -> Iterator[Alert]:
        if paths := self._facts.removed_strays if self._facts else ():
            cause = f"Removed {counted(len(paths), 'stray base file')}, which misled Spark: {first_few(paths)}."
            remedy = (
                "Run again the Spark queries that read the table meanwhile, since they may have missed changes. "
                f"`lakewright doctor {self.table.name}` names any file that was kept aside."
            )
            yield Alert("stray_file", self.subject, self.table.name, one_line(cause), remedy, self._now)

    def _check_reachable(self) -> list[Finding]:
        causes = [f"The table cannot be read. {self._table_error}"] if self._table_error else []
        sources = self.observation.sources.items()
        causes += [f"Source {name!r} cannot be read. {each.error}" for name, each in sources if each.error]
        remedy = (
            "Check the address, the credentials and the server: `lakewright validate` tries them. "
            f"`lakewright doctor {self.table.name}` names damaged files."
        )
        return [Finding(one_line(" ".join(causes)), remedy)] if causes else []

    def _check_stuck_instants(self, facts: TableFacts) -> list[Finding]:
        findings = []
        for instant, age, is_abandoned, is_outside in facts.stuck[:_MAX_STUCK_NAMED]:
            state = f"The {instant.action} {instant.requested} is still {instant.state} after {format_duration(age)}"
            worker = "no process works" if is_abandoned else "a process may work"
            cause = f"{state}, and {worker} on it. It holds up cleaning and archival."
            command = "rollback --outside" if is_outside else service_that_settles(instant.action)
            line = f"`lakewright {command} {self.table.name}`"
            remedy = f"Run {line}." if is_abandoned else f"If its process hangs, end it, then run {line}."
            findings.append(Finding(cause, remedy, instant.requested))
        return findings

    def _check_freshness(self) -> list[Finding]:
        if stopped := self._next_state.stopped:
            waiting = (f"Source {name!r} holds {self._lag_text(name)}, and ingestion has failed." for name in stopped)
            remedy = f"Do as the error says, and run `lakewright ingest {self.table.name}`."
            return [Finding(one_line(" ".join([*waiting, *dict.fromkeys(stopped.values())])), remedy)]
        causes = [
            f"Source {name!r} holds {self._lag_text(name)}, and nothing was taken for "
            f"{format_duration(self._now - streak.since)}."
            for name, streak in self._next_state.waiting.items()
            if self._is_overdue("freshness", streak, self._limits.stale_after)
        ]
        name = self.table.name
        remedy = (
            f"The table is paused by {one_line(self.paused_by)}. `lakewright resume {name}` ends a pause by hand."
            if self.paused_by
            else f"See that Dagster's daemon is up, and read the last run. `lakewright ingest {name}` takes the input."
        )
        return [Finding(" ".join(causes), remedy)] if causes else []

    def _check_source_lag(self) -> list[Finding]:
        causes = [
            f"Source {name!r} is {self._lag_text(name)} ahead, and has been over its limit of "
            f"{self._max_lag(name):,} for {format_duration(self._now - streak.since)}."
            for name, streak in self._next_state.lagging.items()
            if self._is_overdue("source_lag", streak, self._limits.lag_for or self._limits.stale_after)
        ]
        remedy = "Give the table a pool of its own, or its source larger batches. A passing backlog clears by itself."
        return [Finding(" ".join(causes), remedy)] if causes else []

    def _check_compaction_backlog(self, facts: TableFacts) -> list[Finding]:
        health, causes = facts.health, []
        max_log_age = self._limits.max_log_age or max(_MIN_LOG_AGE_LIMIT, 2 * self.table.policy.compact_after)
        if health.read_optimized_age and health.read_optimized_age > max_log_age:
            causes.append(f"The read-optimized view is {format_duration(health.read_optimized_age)} behind.")
        if facts.max_slice_log_bytes > self._limits.max_log_size:
            causes.append(f"One file slice has {format_size(facts.max_slice_log_bytes)} of logs.")
        summary = f"Reads merge {counted(health.log_files, 'log file')}, {format_size(health.log_bytes)} in all."
        remedy = f"Run `lakewright compact {self.table.name}`. If it recurs, give its window more time."
        return [Finding(" ".join([*causes, summary]), remedy)] if causes else []

    def _check_cleaning(self, facts: TableFacts) -> list[Finding]:
        streak, cleaning, health = self._next_state.reclaimable, self.project.cleaning, facts.health
        if streak is None:
            return []
        limit = self._limits.clean_within or _time_for_two_runs(cleaning.cron, cleaning.timezone, streak.since)
        if (waited := self._now - streak.since) <= limit:
            return []
        files = f"{format_size(health.reclaimable_bytes)} in {counted(health.reclaimable_files, 'file')}"
        cause = f"Cleaning would free {files}, the oldest of them past the retention for {format_duration(waited)}."
        return [Finding(cause, f"Run `lakewright clean {self.table.name}`, and see that the cleaning schedule is on.")]

    def _check_small_files(self, facts: TableFacts) -> list[Finding]:
        partition, most = facts.worst_small_files
        if most <= max(1, self._limits.max_small_files):
            return []
        cause = f"The table has {counted(facts.health.small_files, 'small file')}"
        cause += f", {most:,} of them in partition {partition!r}." if partition else "."
        return [Finding(one_line(cause), f"Run `lakewright cluster {self.table.name}`, or put the table in a window.")]

    def _check_quarantine(self, facts: TableFacts) -> list[Finding]:
        if sum(facts.quarantined.values()) <= self._limits.max_quarantined:
            return []
        counts = (f"{counted(rows, 'row')} of source {name!r}" for name, rows in facts.quarantined.items() if rows)
        remedy = f"`lakewright quarantine {self.table.name}` shows why. Fix that, then add --replay, or else --drop."
        return [Finding(one_line(f"Set aside, and not in the table: {', '.join(counts)}."), remedy)]

    def _check_vanished_columns(self, facts: TableFacts) -> list[Finding]:
        findings = []
        if facts.vanished:
            causes = (f"Source {name!r} no longer has {_named(paths)}." for name, paths in facts.vanished.items())
            remedy = (
                "Bring it back, or say what became of it under the table's `renamed` or `dropped` and run "
                f"`lakewright ingest {self.table.name}`."
            )
            findings.append(Finding(one_line(" ".join([*causes, "Changed rows keep their old values there."])), remedy))
        if facts.returned:
            cause = f"A source has {_named(sorted(facts.returned))} again, which `dropped` still lists."
            findings.append(
                Finding(one_line(cause), "Take it off `dropped`, or it goes with the next rows that lack it.")
            )
        if facts.doubtful_nulls:
            cause = (
                f"Two columns were joined, and old values were kept over nulls. Before the join: {facts.doubtful_nulls}"
            )
            remedy = f"Send again the rows whose null was meant, and run {self._checkpoint_command} --to checked`."
            findings.append(Finding(one_line(cause), remedy))
        return findings

    def _check_log_gaps(self, facts: TableFacts) -> list[Finding]:
        causes = {name: " ".join(each) for name, each in facts.gaps.items() if each}
        if not causes:
            return []
        table = self.table.name
        remedy = f"Run `lakewright verify {table} --repair`."
        if not self.table.verify:
            remedy = (
                f"Name its database under `verify`. {remedy} Or mend the rows yourself, and run "
                f"`lakewright checkpoint {table} --source {min(causes)} --to checked`."
            )
        cause = " ".join(f"Source {name!r} may have left rows wrong. {text}" for name, text in causes.items())
        return [Finding(one_line(cause), remedy)]

    def _check_drift(self) -> list[Finding]:
        if not (self.table.verify and (drift := self._next_state.drift)):
            return []
        remedy = f"`lakewright verify {self.table.name}` lists the keys, and with --repair mends their rows."
        return [Finding(one_line(f"The last comparison with its database found {drift}."), remedy)]

    def _check_outside_writer(self, facts: TableFacts) -> list[Finding]:
        other, name = facts.health.outside_writer, self.table.name
        hooks = (window.outside_writers for window in self.project.windows.values() if name in window.tables)
        is_stopped_for_us = not self.table.sources and any(each and each.covers(name) for each in hooks)
        findings = [Finding(other.problem, other.remedy)] if other and not is_stopped_for_us else []
        for write in self._next_state.undone:
            cause = f"Another engine rolled back the write {write}. Its rows are gone, and the checkpoint is past them."
            remedy = (
                f"Take them again with {self._checkpoint_command} --to earliest`, or a later position before them. "
                "If the table counts repeats, send only those rows again, and give `--to checked`."
            )
            findings.append(Finding(cause, remedy, write))
        return findings

    @property
    def _checkpoint_command(self) -> str:
        return f"`lakewright checkpoint {self.table.name}" + " --source NAME" * (len(self.table.sources) > 1)

    def _check_catalog_sync(self, sync: SyncState) -> list[Finding]:
        command, streak = f"`lakewright sync {self.table.name}`", self._next_state.unsynced
        if sync.problem:
            cause = f"The last sync failed, so queries by name may miss partitions or columns. {sync.problem}"
            return [Finding(one_line(cause), f"Fix that. The sync is tried again by itself, or at once by {command}.")]
        if streak is None or (waited := self._now - streak.since) <= _TIME_TO_RUN:
            return []
        return [Finding(f"A commit has waited for its sync for {format_duration(waited)}.", f"Run {command}.")]

    def _is_overdue(self, check: Check, streak: Streak, limit: timedelta | None) -> bool:
        """Tell whether a streak is past its limit. A pause restarts the count, unless the check fails already."""
        was_failing = self.previous is not None and check in self.previous.failing
        paused_at = streak.since if was_failing else self._next_state.paused_at or streak.since
        since = max(streak.since, min(paused_at, streak.since + _MAX_PAUSE_ALLOWANCE))
        if limit is None and self.table.workload == "burst":
            limit = _time_for_two_runs(self.project.ingestion.cron, self.project.ingestion.timezone, since)
        return self._now - since > (limit or max(_MIN_STREAM_STALENESS, 10 * self.table.commit_interval))

    def _lag_text(self, source: str) -> str:
        unit = "file" if self.table.sources[source].files else "message"
        return counted(self.observation.sources[source].lag or 0, unit)

    def _max_lag(self, source: str) -> int:
        return self._limits.max_lag_files if self.table.sources[source].files else self._limits.max_lag

    def _result(self, name: Check, before: CheckResult | None) -> CheckResult:
        """Sum up a check's findings. A result that has not changed keeps the time at which it began."""
        if findings := self.findings[name]:
            cause = " ".join(each.cause for each in findings)
            result = CheckResult(False, cause, findings[0].remedy, findings[0].instant, self._now)
        else:
            cause = "Not checked, as `alerts.ignore` says." if name in self._limits.ignore else CHECKS[name]
            result = CheckResult(True, cause, "", None, self._now)
        is_same = before and (before.passed, before.instant) == (result.passed, result.instant)
        return replace(result, since=before.since) if before and is_same else result

    def _figures(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        if facts := self._facts:
            health = facts.health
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
                "quarantined_rows": sum(facts.quarantined.values()),
            }
            if health.last_write_age is not None:
                figures["last_write_age_seconds"] = round(health.last_write_age.total_seconds())
        lags = [each.lag for each in self.observation.sources.values()]
        if lags and None not in lags:
            since = min((streak.since for streak in self._next_state.waiting.values()), default=self._now)
            figures["lag"] = sum(filter(None, lags))
            figures["waiting_seconds"] = round((self._now - since).total_seconds())
        return figures

    def _update_state(self) -> CheckState:
        """Bring the previous state up to date with whatever could be observed."""
        before, table = self._previous_state, self._facts
        after = replace(before, paused_at=self._now) if self.paused_by else before
        if self._table_error:
            return after
        waiting, lagging = self._source_streaks()
        idle = {name: self._now for name, each in self.observation.sources.items() if each.lag == 0}
        after = replace(after, waiting=waiting, lagging=lagging, caught_up_at=before.caught_up_at | idle)
        after = replace(after, stopped=self._stopped_sources())
        if table is None:
            return after
        until = max(before.rollbacks_until or "", table.rollbacks_until)
        return replace(
            after,
            existed=before.existed or bool(table.health.file_groups),  # a table whose first load fails is taken back
            last_write=table.health.last_write.requested if table.health.last_write else before.last_write,
            reclaimable=self._reclaimable_streak(table),
            unsynced=self._unsynced_streak(table),
            undone=self._undone_writes(table),
            rollbacks_until=until,
            rollbacks_later=tuple(each.instant.requested for each in table.rollbacks if each.instant.last_time > until),
        )

    def _source_streaks(self) -> tuple[dict[str, Streak], dict[str, Streak]]:
        """Return, by source, since when input has waited with none taken, and since when the lag is over its limit."""
        now, before, sources = self._now, self._previous_state, self.observation.sources
        # What was known of a source that cannot be read still holds.
        unreadable = {name for name, source in sources.items() if source.error}
        waiting = {name: streak for name, streak in before.waiting.items() if name in unreadable}
        lagging = {name: streak for name, streak in before.lagging.items() if name in unreadable}
        for name, source in sources.items():
            if source.lag:
                waiting[name] = _continue_streak(before.waiting.get(name), Streak(now, source.checkpoint_hash))
                if source.lag > self._max_lag(name):
                    lagging[name] = _continue_streak(before.lagging.get(name), Streak(now))
        return waiting, lagging

    def _stopped_sources(self) -> dict[str, str]:
        """A failure is over once a check has seen its source with nothing waiting, as when the bad file is removed."""
        before, sources = self._previous_state, self.observation.sources
        if self.failures is None:
            return {name: error for name, error in before.stopped.items() if name in sources and sources[name].lag}
        failed = ((name, run) for name, run in self.failures.items() if run)
        return {
            name: run.error or ""
            for name, run in failed
            if name not in before.caught_up_at or (run.ended_at or run.started_at) >= before.caught_up_at[name]
        }

    def _undone_writes(self, facts: TableFacts) -> dict[str, datetime]:
        found = {each.target: each.lost_at for each in facts.rollbacks if each.lost_at}
        undone = self._previous_state.undone | found if self.table.sources else {}
        return {write: at for write, at in undone.items() if not (facts.moved_at and facts.moved_at > at)}

    def _unsynced_streak(self, facts: TableFacts) -> Streak | None:
        if self.sync is None:
            return self._previous_state.unsynced
        if (commit := facts.health.last_write) is None or self.sync.has_seen(commit.requested):
            return None
        return _continue_streak(self._previous_state.unsynced, Streak(self._now, str(self.sync.synced_at)))

    def _reclaimable_streak(self, facts: TableFacts) -> Streak | None:
        if facts.health.reclaimable_age is None:
            return None
        superseded, period = self._now - facts.health.reclaimable_age, facts.retention.period
        # Under a count of commits or versions, nothing records when a file passed the retention.
        since = superseded + period if period else self._now
        return _continue_streak(self._previous_state.reclaimable, Streak(since, f"{superseded.isoformat()} {period}"))


def _named(columns: Sequence[str]) -> str:
    more = f" and {len(columns) - _MAX_COLUMNS_NAMED} more" if len(columns) > _MAX_COLUMNS_NAMED else ""
    return f"the column{'s' * (len(columns) > 1)} {', '.join(map(repr, columns[:_MAX_COLUMNS_NAMED]))}{more}"


def _continue_streak(before: Streak | None, new: Streak) -> Streak:
    """Keep the earlier streak, and so its start, unless the mark shows progress since then."""
    return before if before and before.mark == new.mark else new


def _time_for_two_runs(cron: str, timezone: str, since: datetime) -> timedelta:
    """Return how long the schedule takes to run twice after `since`. One run may fail for a passing cause."""
    *_, second = islice(firings(cron, timezone, since), 2)
    return latest_occurrence(second, timezone) + _TIME_TO_RUN - since
