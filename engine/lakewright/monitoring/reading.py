"""One look at a table and its sources. It changes nothing, opens no data file, and judges nothing."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from lakewright.commit.checkpoints import STREAMER
from lakewright.config.alerts import AlertsConfig
from lakewright.config.location import options_for
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import CorruptTableError, TableNotFoundError, TimeRangeError
from lakewright.format.instants import Instant, format_time, parse_time
from lakewright.ingest.quarantine.store import SUFFIX, Quarantine
from lakewright.ingest.tables import open_if_created
from lakewright.interop.checkpoints import streamer_checkpoint
from lakewright.interop.writers import Outsiders
from lakewright.monitoring.formatting import cause_of
from lakewright.monitoring.parallel import Steps
from lakewright.monitoring.rollbacks import Rollback, rollbacks_after, settled_until
from lakewright.services.clustering import is_small
from lakewright.services.health import Examination, Health
from lakewright.services.retention import Retention
from lakewright.snapshot.snapshot import Snapshot
from lakewright.sources.kafka import streamer
from lakewright.sources.registry import open_source
from lakewright.sources.source import ReadSideFile
from lakewright.storage import open_storage
from lakewright.table import Table
from lakewright.text import format_duration

# On an object store each partition costs a request, so a large table is slow without being broken.
LONGEST_LISTING = timedelta(minutes=10)

# A table's first check reports no older rollback than this.
_FIRST_LOOK_BACK = timedelta(days=1)
_SILENT = "It did not answer within `alerts.check_timeout`."


@dataclass(frozen=True, slots=True)
class Stuck:
    instant: Instant
    age: timedelta
    is_abandoned: bool
    is_outside: bool  # another engine may yet complete it


@dataclass(frozen=True, slots=True)
class Stored:
    """What a table's own folder says."""

    health: Health
    stuck: tuple[Stuck, ...]
    most_log_bytes: int  # of one slice
    most_small_files: tuple[str, int]  # a partition, and how many it has
    quarantined: dict[str, int]  # by source
    rollbacks: tuple[Rollback, ...]
    rollbacks_until: str


@dataclass(frozen=True, slots=True)
class Standing:
    """Where a source stands. It has an `error` if it could not say."""

    lag: int | None = None
    checkpoint: str = ""  # a hash of it
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Reading:
    """With neither `stored` nor `error`, there is no table yet."""

    at: datetime
    stored: Stored | None = None
    error: str | None = None
    sources: dict[str, Standing] = field(default_factory=dict)


def load_snapshot(config: TableConfig) -> Snapshot:
    return Snapshot.load(open_storage(config.location, options_for(config.location, config.storage_options)))


def read(
    config: TableConfig, retention: Retention, alerts: AlertsConfig, rollbacks_until: str | None, now: datetime
) -> Steps[Reading]:
    """Ever fuller readings, so that a source which hangs does not hide what the table has said."""
    stored, checkpoints, timeout = None, dict[str, str](), alerts.check_timeout
    yield Reading(now, error=_SILENT), timeout
    try:
        if table := open_if_created(config):
            yield (
                Reading(now, error=f"Listing its files takes more than {format_duration(LONGEST_LISTING)}."),
                LONGEST_LISTING,
            )
            # A service may take files away between the timeline's listing and the data's.
            races = retry_if_exception_type((CorruptTableError, TimeRangeError))
            for attempt in Retrying(retry=races, stop=stop_after_attempt(2), reraise=True):
                with attempt:
                    examination = Examination(load_snapshot(config), table.policy, retention, now)
                    checkpoints = dict(examination.snapshot.timeline.extra_metadata.checkpoints)
                    if any(source.kafka for source in config.sources.values()):
                        checkpoints[STREAMER] = streamer_checkpoint(examination.snapshot.timeline) or ""
                    stored = _stored(table, examination, alerts.limits(config.name).stuck_after, rollbacks_until)
    except Exception as error:  # whatever is wrong with one table, the others are checked
        yield Reading(now, error=cause_of(error)), timeout
        return
    reading = Reading(now, stored, sources=dict.fromkeys(config.sources, Standing(error=_SILENT)))
    yield reading, timeout
    for name, source in config.sources.items():
        standing = _standing(config, source, checkpoints, table.read_side_file if table else _no_side_file)
        reading = replace(reading, sources=reading.sources | {name: standing})
        yield reading, timeout


def _stored(table: Table, examination: Examination, stuck_after: timedelta, rollbacks_until: str | None) -> Stored:
    snapshot, now, health = examination.snapshot, examination.now, examination.health(stuck_after)
    timeline, zone, slices = snapshot.timeline, snapshot.properties.zone, snapshot.file_slices
    small = Counter(each.partition for each in slices if health.small_files and is_small(each, table.policy))
    checkpoints, outsiders = timeline.extra_metadata.checkpoints, Outsiders(timeline)
    with_quarantine = (name.removesuffix(SUFFIX) for name in checkpoints if name.endswith(SUFFIX))
    return Stored(
        health=health,
        stuck=tuple(
            Stuck(each, now - parse_time(each.requested, zone), outsiders.is_abandoned(each), each in outsiders.live)
            for each in health.stuck
        ),
        most_log_bytes=max((sum(log.size for log in each.logs_to_merge) for each in slices), default=0),
        most_small_files=small.most_common(1)[0] if small else ("", 0),
        quarantined={name: len(Quarantine(name, checkpoints, table.read_side_file)) for name in with_quarantine},
        rollbacks=tuple(rollbacks_after(timeline, rollbacks_until or format_time(now - _FIRST_LOOK_BACK, zone))),
        rollbacks_until=settled_until(timeline),
    )


def _standing(
    table: TableConfig, config: SourceConfig, checkpoints: Mapping[str, str], read_side_file: ReadSideFile
) -> Standing:
    try:
        checkpoint = streamer.Standing.among(checkpoints, table, config).checkpoint
        with closing(open_source(table, config)) as source:
            lag = source.lag(checkpoint, read_side_file)
    except Exception as error:
        return Standing(error=cause_of(error))
    return Standing(lag, hashlib.sha256(repr(checkpoint).encode()).hexdigest()[:16])


def _no_side_file(name: str) -> bytes:
    raise TableNotFoundError(f"A table that does not exist has no side file {name!r}.")
