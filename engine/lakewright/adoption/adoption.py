"""Makes another engine's table ours to change, in place. Only `hoodie.properties` is written."""

from collections.abc import Mapping
from dataclasses import dataclass

from lakewright.adoption import consequences
from lakewright.adoption.entry import Entry, adopted_entry
from lakewright.adoption.inspection import inspect
from lakewright.adoption.job import by_present_name
from lakewright.clock import Clock
from lakewright.commit.committer import Committer
from lakewright.commit.properties_file import update_properties
from lakewright.config.table import TableContract, TablePolicy
from lakewright.errors import UnsupportedTableError, WriteConflictError
from lakewright.format.outside import TopicOffsets
from lakewright.interop.checkpoints import streamer_checkpoint
from lakewright.snapshot.snapshot import Snapshot, load_properties
from lakewright.storage import Location, open_storage

_CLEANING = "We clean as the project's `cleaning` says, by default down to 24 hours. Set it if readers need more."
_UNASKED = "it was adopted for services alone"


@dataclass(frozen=True, slots=True)
class Adoption:
    """What adopting a table does, or in a dry run would do."""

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
    storage, given = open_storage(location, storage_options), by_present_name(options or {})
    snapshot = Snapshot.load(storage)
    old, where = snapshot.properties, storage.location
    checkpoint = streamer_checkpoint(snapshot.timeline)
    topic = offsets.topic if (offsets := TopicOffsets.parse(checkpoint or "")) else None
    if old.is_ours and not old.adopted:
        entry = adopted_entry(old.name, where, old.contract, given, topic, writes=True)
        return Adoption(where, old.contract, entry, {}, notes=("We created this table, so it needs no adoption.",))

    inspection = inspect(snapshot, given, services_only)
    refusal = "; ".join(inspection.write_obstacles)
    if refusal and not services_only:
        raise UnsupportedTableError(
            f"We cannot write the rows of {where} as its writer does: {refusal}. Nothing was changed. Give that job's "
            "options (--properties), adopt it for services alone (--services-only), or build a copy that we can write "
            "with `lakewright migrate`."
        )
    refusal = refusal or _UNASKED * services_only
    new = old.adopting(inspection.adopted.model_copy(update={"write_refusal": refusal}))
    entry = adopted_entry(old.name, where, new.contract, given, topic, writes=not refusal)
    for_spark = {} if old.adopted else consequences.write_options(new, given)  # the user may have removed some since
    added = {name: value for name, value in new.values.items() if old.values.get(name) != value} | for_spark
    if not dry_run:
        with Committer(storage, clock or Clock(), TablePolicy().lock_expiry).locked():
            if load_properties(storage).version != old.version:
                raise WriteConflictError(f"{where} was upgraded while we inspected it. Run this again.")
            update_properties(storage, added)
    changes = consequences.changes(snapshot, new, for_spark, checkpoint)
    notes = (*inspection.notes, *consequences.of_the_lock(new, given, for_spark))
    if not entry.cleaning:
        notes += (_CLEANING,)
    return Adoption(where, new.contract, entry, added, tuple(changes), notes, refusal or None)
