"""A table's health is its figures, and the services that are due."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from statistics import median

from lakewright.config.services import automatic_services
from lakewright.execution.grouping import group_by
from lakewright.format.instants import Instant
from lakewright.interop.writers import OutsideWriter, unlocked_writer
from lakewright.services import clustering
from lakewright.services.service import service_class
from lakewright.services.state import TableState
from lakewright.snapshot.timeline import FileGroup

STUCK_AFTER = timedelta(minutes=30)


@dataclass(frozen=True, slots=True)
class Need:
    """A need is a service that is due. It will read `bytes` and handle `files`."""

    service: str
    reason: str
    bytes: int
    files: int
    benefit: float


@dataclass(frozen=True, slots=True)
class Health:
    """Counts are of the current slices, except the `reclaimable` ones. An age is None if nothing has that age."""

    file_groups: int
    bytes: int
    partitions: int
    partition_skew: float  # the largest partition's bytes, over the median's
    log_files: int
    log_bytes: int
    read_optimized_age: timedelta | None  # since the oldest change that this view lacks
    small_files: int  # those that a clustering could join
    reclaimable_files: int
    reclaimable_bytes: int
    reclaimable_age: timedelta | None  # since the oldest of them was superseded
    timeline_length: int
    archival_held_by: str | None
    savepoints: tuple[str, ...]
    stuck: tuple[Instant, ...]
    last_write: Instant | None
    last_write_age: timedelta | None
    needs: tuple[Need, ...]
    later_needs: tuple[Need, ...] = ()  # what may be due once those are met
    outside_writer: OutsideWriter | None = None  # another engine that shares no lock with us
    vanished_columns: tuple[str, ...] = ()  # those that a project's source no longer has
    log_gaps: tuple[str, ...] = ()  # what a project's change logs have left untold


def due_services(state: TableState) -> list[Need]:
    """Ask each registered service in turn. The file groups that one takes are left out of the later ones."""
    needs, taken = [], set[FileGroup]()
    for entry in automatic_services():
        service = service_class(entry.name)
        if (service.runs_in_backlog or not state.cleaning_backlog) and (due := service.due(state, taken)):
            needs.append(Need(entry.name, due.reason, due.bytes, due.files, due.benefit))
            taken |= due.groups
    return needs


def measure_health(state: TableState, stuck_after: timedelta = STUCK_AFTER) -> Health:
    snapshot, timeline, backlog = state.snapshot, state.snapshot.timeline, state.cleaning_backlog
    slices = backlog.current_slices if backlog else snapshot.file_slices
    logs = [log for each in slices for log in each.logs_to_merge]
    partitions = group_by(slices, lambda each: each.partition).values()
    sizes = [sum(each.size for each in partition) for partition in partitions]
    small = Counter(each.partition for each in slices if clustering.is_small(each, state.policy))
    writes = (each for each in reversed(timeline.by_completion) if not timeline.metadata(each).is_service)
    last_write = next(writes, None)
    last_written = last_write.last_time if last_write else max((each.last_write for each in slices), default=None)
    oldest_log = min((timeline.completion_of(each.logs[0].instant) for each in slices if each.logs), default=None)
    needs = due_services(state) if snapshot.properties.is_ours else []
    return Health(
        file_groups=len(slices),
        bytes=sum(sizes),
        partitions=len(sizes),
        partition_skew=max(sizes) / max(median(sizes), 1) if sizes else 1.0,
        log_files=len(logs),
        log_bytes=sum(log.size for log in logs),
        read_optimized_age=state.age(oldest_log) if oldest_log else None,
        small_files=0 if clustering.why_impossible(snapshot) else sum(n for n in small.values() if n > 1),
        reclaimable_files=state.reclaimable.files,
        reclaimable_bytes=state.reclaimable.bytes,
        reclaimable_age=state.age(state.reclaimable.since) if state.reclaimable.since else None,
        timeline_length=len(timeline.instants),
        archival_held_by=None if backlog else state.archival_plan.held_by,
        savepoints=tuple(sorted(timeline.savepoints)),
        stuck=tuple(state.stuck_instants(stuck_after)),
        last_write=last_write,
        last_write_age=state.age(last_written) if last_written else None,
        needs=tuple(needs),
        later_needs=tuple(_later_needs(state, needs)) if needs else (),
        outside_writer=unlocked_writer(snapshot, state.policy),
    )


def _later_needs(state: TableState, needs: list[Need]) -> Iterator[Need]:
    for entry in automatic_services():
        if all(need.service != entry.name for need in needs) and (due := service_class(entry.name).due_later(state)):
            yield Need(entry.name, due.reason, due.bytes, due.files, due.benefit)
