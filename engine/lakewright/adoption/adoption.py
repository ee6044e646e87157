"""`adopt` makes another engine's table ours to change, in place. It writes only `hoodie.properties`."""

from collections.abc import Mapping
from dataclasses import dataclass

from lakewright.adoption import effects
from lakewright.adoption.entry import Entry, adopted_entry
from lakewright.adoption.inspection import inspect
from lakewright.adoption.job import by_present_name
from lakewright.clock import Clock
from lakewright.commit.properties_file import update_properties
from lakewright.config.table import TableContract
from lakewright.context import TableContext
from lakewright.errors import UnsupportedTableError, WriteConflictError
from lakewright.format.interop_state import TopicOffsets
from lakewright.interop.checkpoints import streamer_checkpoint
from lakewright.interop.sharing import open_committer
from lakewright.snapshot.snapshot import Snapshot, load_properties
from lakewright.storage import Location, open_storage

_CLEANING_NOTE = "We clean as the project's `cleaning` says, by default down to 24 hours. Set it if readers need more."
_SERVICES_ONLY = "it was adopted for services alone"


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
    storage, job_options = open_storage(location, storage_options), by_present_name(options or {})
    snapshot = Snapshot.load(storage)
    old, where = snapshot.properties, storage.location
    checkpoint = streamer_checkpoint(snapshot.timeline)
    topic = offsets.topic if (offsets := TopicOffsets.parse(checkpoint or "")) else None
    if old.is_ours and not old.adopted:
        entry = adopted_entry(old.name, where, old.contract, job_options, topic, writes=True)
        return Adoption(where, old.contract, entry, {}, notes=("We created this table, so it needs no adoption.",))

    inspection = inspect(snapshot, job_options, services_only)
    refusal = "; ".join(inspection.write_blockers)
    if refusal and not services_only:
        raise UnsupportedTableError(
            f"We cannot write the rows of {where} as its writer does: {refusal}. Nothing was changed. Give that job's "
            "options (--properties), adopt it for services alone (--services-only), or build a copy that we can write "
            "with `lakewright migrate`."
        )
    if services_only and not refusal:
        refusal = _SERVICES_ONLY
    new = old.adopting(inspection.adopted.model_copy(update={"write_refusal": refusal}))
    entry = adopted_entry(old.name, where, new.contract, job_options, topic, writes=not refusal)
    # Only the first adoption adds Spark's options, since the user may have removed some on purpose.
    spark_options = {} if old.adopted else effects.write_options(new, job_options)
    added = {name: value for name, value in new.values.items() if old.values.get(name) != value} | spark_options
    if not dry_run:
        with open_committer(TableContext(storage, clock or Clock())).locked():
            if load_properties(storage).version != old.version:
                raise WriteConflictError(f"{where} was upgraded while we inspected it. Run this again.")
            update_properties(storage, added)
    changes = effects.changes(snapshot, new, spark_options, checkpoint)
    notes = (*inspection.notes, *effects.locking_notes(new, job_options, spark_options))
    if not entry.cleaning:
        notes += (_CLEANING_NOTE,)
    return Adoption(where, new.contract, entry, added, tuple(changes), notes, refusal or None)
