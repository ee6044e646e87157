"""`adopt` makes another engine's table ours to change, in place. It writes only `hoodie.properties`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lakewright.adoption import hudi
from lakewright.adoption.entry import Entry, adopted_entry
from lakewright.adoption.inspection import Inspection
from lakewright.clock import Clock
from lakewright.commit.properties_file import update_properties
from lakewright.config.table import TableContract
from lakewright.context import TableContext
from lakewright.errors import UnsupportedTableError, WriteConflictError
from lakewright.format.interop_state import TopicOffsets
from lakewright.format.properties import TableProperties
from lakewright.interop.checkpoints import streamer_checkpoint
from lakewright.interop.sharing import open_committer
from lakewright.metadata.properties import unmaintained_indexes
from lakewright.schema.meta import DEBEZIUM_OPERATION
from lakewright.snapshot.snapshot import Snapshot, load_properties
from lakewright.storage import Location, open_storage

_CLEANING_NOTE = "We clean down to 24 hours, unless the project gives a retention. Set `retain` if readers need more."

_LOCK, _ORDERING_FIELD = "hoodie.write.lock.provider", "hoodie.payload.ordering.field"
_SHARED_LOCK, _FAILED_WRITES = "StorageBasedLockProvider", "hoodie.cleaner.policy.failed.writes"
_PURPOSES = {
    hudi.CONCURRENCY: "Spark checks its commits against ours",
    _LOCK: "the lock that this mode needs",
    _FAILED_WRITES: "Spark leaves our unfinished commits alone",
    "hoodie.write.auto.upgrade": "a newer Hudi does not upgrade the table",
    "hoodie.write.table.version": "the version that it keeps",
    _ORDERING_FIELD: "Spark's compaction lets the newer row win",
}


@dataclass(frozen=True, slots=True)
class Adoption:
    """This report says what adopting a table did or, in a dry run, would do."""

    location: str
    contract: TableContract
    entry: Entry  # for the project file
    properties: Mapping[str, str]  # the lines of hoodie.properties that are added or changed
    changes: tuple[str, ...] = ()  # for the table's other writers and its readers
    notes: tuple[str, ...] = ()  # what was assumed, and should be checked
    write_refusal: str | None = None  # why only services may run


def adopt(
    location: Location,
    *,
    dry_run: bool = False,
    options: Mapping[str, object] | None = None,
    services_only: bool = False,
    storage_options: Mapping[str, object] | None = None,
    clock: Clock | None = None,
) -> Adoption:
    """Take over a table that Spark, Flink or Hudi Streamer wrote. Doing it again changes nothing.

    Args:
        dry_run: Only inspect the table.
        options: The `hoodie.*` options of the job that writes it, for what a table does not record, such as its index.
        services_only: Compact, clean, cluster and archive it, but refuse to write rows.
    """
    storage, job_options = open_storage(location, storage_options), hudi.by_present_name(options or {})
    snapshot = Snapshot.load(storage)
    old, where = snapshot.properties, storage.location
    checkpoint = streamer_checkpoint(snapshot.timeline)
    topic = offsets.topic if (offsets := TopicOffsets.parse(checkpoint or "")) else None
    if old.is_ours and not old.adopted:
        entry = adopted_entry(old.name, where, old.contract, job_options, topic, writes=True)
        return Adoption(where, old.contract, entry, {}, notes=("We created this table, so it needs no adoption.",))

    inspection = Inspection(snapshot, job_options)
    adopted = inspection.infer(services_only)
    refusal = "; ".join(inspection.write_blockers)
    if refusal and not services_only:
        raise UnsupportedTableError(
            f"We cannot write the rows of {where} as its writer does: {refusal}. Nothing was changed. Give that job's "
            "options (--properties), adopt it for services alone (--services-only), or build a copy that we can write "
            "with `lakewright migrate`."
        )
    if services_only and not refusal:
        refusal = "it was adopted for services alone"
    new = old.adopting(adopted.model_copy(update={"write_refusal": refusal}))
    entry = adopted_entry(old.name, where, new.contract, job_options, topic, writes=not refusal)
    # Only the first adoption adds Spark's options, since the user may have removed some on purpose.
    spark_options = {} if old.adopted else _write_options(new, job_options)
    added = {name: value for name, value in new.values.items() if old.values.get(name) != value} | spark_options
    if not dry_run:
        with open_committer(TableContext(storage, clock or Clock())).locked():
            if load_properties(storage).version != old.version:
                raise WriteConflictError(f"{where} was upgraded while we inspected it. Run this again.")
            update_properties(storage, added)
    changes = tuple(_changes(snapshot, new, spark_options))
    if checkpoint and not refusal:
        changes += tuple(_checkpoint_notes(snapshot, checkpoint))
    notes = () if services_only else tuple(inspection.notes(new))
    notes += tuple(_locking_notes(new, job_options, spark_options))
    if not entry.cleaning:
        notes += (_CLEANING_NOTE,)
    return Adoption(where, new.contract, entry, added, changes, notes, refusal or None)


def _write_options(adopted: TableProperties, job_options: hudi.Options) -> dict[str, str]:
    """Return the options that keep Spark from harming our work, but none that its job sets: that would fail it."""
    options, ordering = adopted.sharing_options, adopted.merging.ordering
    needs_the_field = adopted.dialect.logs_merge_by_ordering_field and adopted.contract.type == "merge_on_read"
    if needs_the_field and ordering == adopted.contract.ordering != ():
        options[_ORDERING_FIELD] = ordering[0]
    stated = {*hudi.by_present_name(adopted.values), *job_options}
    return {
        name: value for name, value in options.items() if name in _PURPOSES and hudi.present_name(name) not in stated
    }


def _changes(before: Snapshot, adopted: TableProperties, spark_options: hudi.Options) -> Iterator[str]:
    """Describe, a paragraph each, what adoption changes."""
    if adopted.values != before.properties.values:
        yield "hoodie.properties records what we learnt, under `lakewright.`. Hudi ignores it."
    for name, value in spark_options.items():
        yield f"It gains {name}={value}: {_PURPOSES[name]}."
    if spark_options:
        yield (
            "Spark takes these as write options. A job that gives one another value fails with `Config conflict`: "
            "take it out of the job, or first show us the job's options, and we leave it to the job."
        )
    if indexes := unmaintained_indexes(adopted):
        yield (
            f"Our first commit or service drops {', '.join(indexes)} from the metadata table, and keeps its files. "
            "Spark builds them again at its next write, if its options ask for them."
        )
    timeline = before.timeline
    for each in timeline.pending("clustering", "replacecommit"):
        if each not in timeline.unfinished_writes and not timeline.is_revocable(each):
            yield (
                f"Our writes to the files of the clustering {each.requested} are refused while it is pending. Let the "
                "job finish it, or remove it with `lakewright rollback --outside`."
            )


def _checkpoint_notes(snapshot: Snapshot, checkpoint: str) -> Iterator[str]:
    if not (offsets := TopicOffsets.parse(checkpoint)):
        yield (
            "Hudi Streamer's checkpoint is not one of Kafka's, so a source of ours starts from its beginning. "
            "To start it later, use `lakewright checkpoint`."
        )
        return
    yield (
        f"A source on the topic {offsets.topic} goes on from Hudi Streamer's checkpoint, now {checkpoint:.200}, and "
        "keeps that up to date. Stop Hudi Streamer first."
    )
    if DEBEZIUM_OPERATION in snapshot.schema.names:
        yield (
            "That source adds columns of its own, such as _lakewright_position. To go back to Hudi Streamer, give it "
            "hoodie.write.set.null.for.missing.columns=true."
        )


def _locking_notes(adopted: TableProperties, job_options: hudi.Options, spark_options: hudi.Options) -> Iterator[str]:
    """Say what the job needs if it is to go on writing beside us."""
    settings = hudi.by_present_name({**spark_options, **adopted.values}) | dict(job_options)
    is_single_writer = settings.get(hudi.CONCURRENCY, "single_writer").lower() == "single_writer"
    is_eager = settings.get(hudi.present_name(_FAILED_WRITES), "").upper() == "EAGER"
    if is_single_writer or is_eager or not settings.get(_LOCK, "").endswith(_SHARED_LOCK):
        yield "The job shares no lock with us. Stop it, or let the two take turns in a window."
    elif _LOCK in spark_options:
        yield f"If the job goes on, it needs Hudi 1.0.2 or later and the hudi-aws bundle, for {_SHARED_LOCK}."
