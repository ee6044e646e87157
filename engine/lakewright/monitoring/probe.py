"""A probe observes one table and its sources. It judges nothing, and changes nothing but to remove stray files."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, tzinfo
from typing import NamedTuple

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from lakewright.commit.checkpoints import DOUBTFUL_NULLS
from lakewright.config.alerts import AlertsConfig
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import CorruptTableError, TimeRangeError
from lakewright.format import records
from lakewright.format.instants import Instant, format_time, parse_time
from lakewright.format.interop_state import STREAMER
from lakewright.ingest.gaps import Gaps
from lakewright.ingest.positions import last_moved_at
from lakewright.ingest.quarantine.store import SUFFIX, Quarantine
from lakewright.ingest.source_columns import returned_columns, vanished_columns
from lakewright.ingest.subscriptions import StoredCheckpoint, subscribe
from lakewright.ingest.tables import open_if_created, storage_of
from lakewright.interop.checkpoints import streamer_checkpoint
from lakewright.interop.sharing import open_committer
from lakewright.interop.undone_writes import was_built_on
from lakewright.interop.writers import OtherWriters
from lakewright.monitoring.formatting import cause_of
from lakewright.monitoring.parallel import Steps
from lakewright.services.clustering import is_small
from lakewright.services.health import Health, measure_health
from lakewright.services.retention import Retention
from lakewright.services.state import TableState
from lakewright.services.strays import find_strays, remove_strays
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline
from lakewright.sources.registry import open_source
from lakewright.sources.source import ReadSideFile, no_side_file
from lakewright.storage.committed import error_context
from lakewright.table import Table
from lakewright.text import format_duration

# On an object store each partition costs a request, so a large table is slow without being broken.
MAX_LISTING_TIME = timedelta(minutes=10)

# A table's first check reports no older rollback than this.
_FIRST_LOOK_BACK = timedelta(days=1)
_SLOW_LISTING = f"Listing its files takes more than {format_duration(MAX_LISTING_TIME)}."
_NO_ANSWER = "It did not answer within `alerts.check_timeout`."


class StuckInstant(NamedTuple):
    instant: Instant
    age: timedelta
    is_abandoned: bool
    is_outside: bool  # another engine may yet complete it


class Rollback(NamedTuple):
    """The rollback `instant`, by any process of any engine, removed the dead instant `target`."""

    instant: Instant
    target: str
    action: str
    files: int
    lost_at: datetime | None = None  # if `target` was a completed write, whose checkpoints later ones carry on


class TableFacts(NamedTuple):
    """The checks need these facts from a table's own folder."""

    health: Health
    retention: Retention
    stuck: tuple[StuckInstant, ...]
    max_slice_log_bytes: int
    worst_small_files: tuple[str, int]  # the partition with the most small files, and their number
    quarantined: dict[str, int]  # rows by source
    rollbacks: tuple[Rollback, ...]
    rollbacks_until: str
    removed_strays: tuple[str, ...] = ()
    vanished: Mapping[str, Sequence[str]] = {}  # columns by source
    returned: frozenset[str] = frozenset()  # columns that are listed as dropped, and are there again
    gaps: Mapping[str, Sequence[str]] = {}  # by source, what its change log has left untold
    doubtful_nulls: str = ""
    moved_at: datetime | None = None  # when a source was last moved by hand


class SourceLag(NamedTuple):
    """A source holds `lag` files or messages that the table lacks. If it could not say, it has an `error`."""

    lag: int | None = None
    checkpoint_hash: str = ""
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Observation:
    """One probe found this at one time. With neither `facts` nor `error`, there is no table yet."""

    at: datetime
    facts: TableFacts | None = None
    error: str | None = None
    sources: dict[str, SourceLag] = field(default_factory=dict)


def probe_table(
    config: TableConfig, alerts: AlertsConfig, rollbacks_until: str | None, now: datetime, removes_strays: bool = False
) -> Steps[Observation]:
    """Yield ever fuller observations, so that a source which hangs does not hide what the table has said."""
    facts, checkpoints, timeout = None, dict[str, str](), alerts.check_timeout
    yield Observation(now, error=_NO_ANSWER), timeout
    try:
        if table := open_if_created(config):
            yield Observation(now, error=_SLOW_LISTING), MAX_LISTING_TIME
            # A service may take files away between the timeline's listing and the data's.
            on_race = retry_if_exception_type((CorruptTableError, TimeRangeError))
            for attempt in Retrying(retry=on_race, stop=stop_after_attempt(2), reraise=True):
                with attempt:
                    state = TableState(Snapshot.load(storage_of(config)), table.policy, Retention.of(table.policy), now)
                    checkpoints = dict(state.snapshot.timeline.extra_metadata.checkpoints)
                    if any(source.kafka for source in config.sources.values()):
                        checkpoints[STREAMER] = streamer_checkpoint(state.snapshot.timeline) or ""
                    facts = _table_facts(table, state, alerts.limits(config.name).stuck_after, rollbacks_until)
                    vanished, returned = (
                        vanished_columns(state.snapshot, config),
                        returned_columns(state.snapshot, config),
                    )
                    gaps = {name: Gaps.read(state.snapshot, name).describe(config) for name in config.sources}
                    facts = facts._replace(vanished=vanished, returned=returned, gaps=gaps)
            if facts and removes_strays and (strays := find_strays(state)):
                facts = facts._replace(removed_strays=remove_strays(open_committer(table.context), strays))
    except Exception as error:  # whatever is wrong with one table, the others are checked
        yield Observation(now, error=cause_of(error)), timeout
        return
    observation = Observation(now, facts, sources=dict.fromkeys(config.sources, SourceLag(error=_NO_ANSWER)))
    yield observation, timeout
    for name, source in config.sources.items():
        source_lag = _source_lag(config, source, checkpoints, table.read_side_file if table else no_side_file)
        observation = replace(observation, sources=observation.sources | {name: source_lag})
        yield observation, timeout


def _table_facts(table: Table, state: TableState, stuck_after: timedelta, rollbacks_until: str | None) -> TableFacts:
    snapshot, now, health = state.snapshot, state.now, measure_health(state, stuck_after)
    timeline, zone, slices = snapshot.timeline, snapshot.properties.zone, snapshot.file_slices
    small = Counter(each.partition for each in slices if health.small_files and is_small(each, table.policy))
    checkpoints, others = timeline.extra_metadata.checkpoints, OtherWriters(timeline)
    ages = {each: now - parse_time(each.requested, zone) for each in health.stuck}
    with_quarantine = (name.removesuffix(SUFFIX) for name in checkpoints if name.endswith(SUFFIX))
    return TableFacts(
        health=health,
        retention=state.retention,
        stuck=tuple(StuckInstant(each, ages[each], others.is_abandoned(each), each in others.live) for each in ages),
        max_slice_log_bytes=max((sum(log.size for log in each.logs_to_merge) for each in slices), default=0),
        worst_small_files=small.most_common(1)[0] if small else ("", 0),
        quarantined={name: len(Quarantine(name, checkpoints, table.read_side_file)) for name in with_quarantine},
        rollbacks=tuple(_rollbacks_after(timeline, rollbacks_until or format_time(now - _FIRST_LOOK_BACK, zone), zone)),
        rollbacks_until=_settled_until(timeline),
        doubtful_nulls=checkpoints.get(DOUBTFUL_NULLS, ""),
        moved_at=last_moved_at(checkpoints),
    )


def _source_lag(
    table: TableConfig, config: SourceConfig, checkpoints: Mapping[str, str], read_side_file: ReadSideFile
) -> SourceLag:
    try:
        checkpoint = StoredCheckpoint.among(checkpoints, table, config).text
        with closing(open_source(config)) as source:
            lag = source.lag(subscribe(table, checkpoint, read_side_file))
    except Exception as error:
        return SourceLag(error=cause_of(error))
    return SourceLag(lag, hashlib.sha256(repr(checkpoint).encode()).hexdigest()[:16])


def _rollbacks_after(timeline: Timeline, time: str, zone: tzinfo | None) -> list[Rollback]:
    """Return the rollbacks that completed after `time`, those in the archive too."""
    timeline, found = timeline.with_archive_since(time), []
    for instant in timeline.instants:
        is_new = instant.action == "rollback" and instant.state == "completed" and instant.last_time > time
        if is_new and not _gave_way(timeline, instant):
            result = timeline.result(instant)
            actions = {each["commitTime"]: each["action"] for each in result.get("instantsRollback") or ()}
            for target in result.get("commitsRollback") or ():
                files = result.get("totalFilesDeleted") or 0
                lost_at = parse_time(instant.requested, zone) if was_built_on(timeline, target, instant) else None
                found.append(Rollback(instant, target, actions.get(target, "instant"), files, lost_at))
    return found


def _settled_until(timeline: Timeline) -> str:
    """Return the latest instant time at or before which no rollback can still complete."""
    pending = timeline.pending("rollback")
    if pending and (completion := timeline.dialect.fixed_completion(pending[0].requested)):
        return format_time(parse_time(completion) - timedelta(milliseconds=1))
    return timeline.latest


def _gave_way(timeline: Timeline, rollback: Instant) -> bool:
    """Tell whether the rollback removed a live service that yielded to a writer, which is no cause for an alert."""
    plan = timeline.files.read(rollback.requested, "requested", records.decode)
    if plan is None:
        # It may have been archived since the timeline's own view of the archive was read.
        archives = timeline.archive, timeline.dialect.open_archive(timeline.storage)
        if archive := next((each for each in archives if each.find(rollback.requested)), None):
            with error_context(timeline.storage, timeline.path_of(rollback)):
                plan = records.decode(archive.contents(rollback)[0])
    return records.GAVE_WAY in ((plan or {}).get("extraMetadata") or {})
