"""An inspection decides what we would record of another engine's table. It reads, and changes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lakewright.adoption import compatibility, hudi
from lakewright.adoption.indexes import BucketInference, has_buckets, has_non_blocking_ids, index_in_metadata, is_global
from lakewright.adoption.job import by_present_name, whole_number
from lakewright.adoption.merge_rule import infer_merge, unrecorded_merge_options
from lakewright.adoption.row_scan import RowFindings, scan_rows
from lakewright.config.conventions import Conventions
from lakewright.errors import ConfigError, UnsupportedTableError
from lakewright.format.adopted import Adopted
from lakewright.format.merge_settings import names_in
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot

_JOB_ONLY_OPTIONS = (
    hudi.INDEX,
    hudi.BUCKETS,
    hudi.BUCKET_COLUMNS,
    hudi.PARTITION_FIELDS,
    hudi.TIME_BASED,
    "hoodie.index.class",
)
# A job that disagrees with the table on one of these is some other table's.
_IDENTIFYING_OPTIONS = (hudi.RECORD_KEY_FIELDS, hudi.PARTITION_FIELDS)


@dataclass
class Inspection:
    adopted: Adopted
    write_blockers: list[str]
    notes: list[str] = field(default_factory=list)


class _Draft(NamedTuple):
    settings: dict[str, object]
    conventions: dict[str, Any]
    options: dict[str, str]
    blockers: list[str]


def inspect(snapshot: Snapshot, given: hudi.Options, services_only: bool) -> Inspection:
    """Infer the table's settings, with the help of the options that are `given` for its job.

    Raise UnsupportedTableError if not even services can run on it.
    """
    earlier = snapshot.properties.adopted
    given = {**(earlier.options if earlier else {}), **given}
    options = _effective_options(snapshot, given)
    to_record = {name: value for name, value in given.items() if name.startswith(_JOB_ONLY_OPTIONS)}
    to_record |= unrecorded_merge_options(snapshot.properties, snapshot.schema, given)
    snapshot = _as_if_adopted(snapshot, Adopted(options=to_record))
    _require_supported(snapshot, options)

    properties, slices = snapshot.properties, snapshot.latest_slices
    merge = infer_merge(properties.merging, snapshot.schema)
    adopted = Adopted(
        key=names_in(properties.values, "hoodie.table.recordkey.fields") or (RECORD_KEY,), ordering=merge.ordering
    )
    contract = properties.adopting(adopted).contract
    blockers = list(compatibility.write_blockers(snapshot, contract, options))
    index = "BUCKET" if has_buckets(slices, options) else options.get(hudi.INDEX, "").upper()
    index = index or index_in_metadata(snapshot)
    buckets = BucketInference(contract, options) if index == "BUCKET" else None

    # What an earlier adoption learnt still holds, unless that one left the table's rows to its job.
    known = earlier.conventions if earlier and not earlier.write_refusal else None
    findings = RowFindings(dict(known or {}))
    if not blockers and (buckets or not services_only):
        findings = scan_rows(snapshot, contract, options, findings.conventions, buckets, is_global(index))
    blockers += findings.blockers
    if (key := findings.cross_partition_key) and is_global(index):
        if hudi.INDEX in options:
            blockers.append(f"its index is global, yet the key {key!r:.80} is in several partitions")
        index = options.get(hudi.INDEX, "")

    conventions = findings.conventions | merge.conventions
    if properties.partitioning.dropped:
        conventions["dropped_columns"] = contract.partition_columns
    is_table_wide = not buckets and (is_global(index) or not contract.partition_by)
    settings: dict[str, object] = {"merge": merge.rule, "key_scope": "table" if is_table_wide else "partition"}
    draft = _Draft(settings | {"buckets": None, "concurrency": "optimistic"}, conventions, to_record, blockers)
    if buckets:
        _add_buckets(draft, buckets, slices, options)
    update = {
        "version": contract.version,
        "settings": draft.settings,
        "conventions": Conventions(**draft.conventions),
        "options": draft.options | ({hudi.INDEX: index} if index else {}),
    }
    adopted = adopted.model_copy(update=update)
    notes = [] if services_only else list(_notes(_as_if_adopted(snapshot, adopted), options, index, findings))
    return Inspection(adopted, draft.blockers, notes)


def _add_buckets(draft: _Draft, buckets: BucketInference, slices: Sequence[FileSlice], options: hudi.Options) -> None:
    conclusion = buckets.conclusion()
    if isinstance(conclusion, str):
        draft.blockers.append(conclusion)
        # Services need only know that there are buckets.
        draft.settings["buckets"] = (
            whole_number(options, hudi.BUCKETS) or len({each.file_id[:8] for each in slices}) or 1
        )
    else:
        count, hashing = conclusion
        draft.settings["buckets"] = count
        draft.conventions.update(hashing._asdict())
        if not draft.blockers:
            draft.options.update({hudi.BUCKETS: str(count), hudi.BUCKET_COLUMNS: ",".join(hashing.bucket_columns)})
    if has_non_blocking_ids(slices) or options.get(hudi.CONCURRENCY, "").upper().startswith("NON_BLOCKING"):
        if draft.settings["merge"] == "partial":
            draft.blockers.append("its writers fill in columns without blocking each other, which ours cannot")
        else:
            draft.settings["concurrency"] = "non_blocking"


def _require_supported(snapshot: Snapshot, options: hudi.Options) -> None:
    if reasons := list(compatibility.unsupported_features(snapshot, options)):
        raise UnsupportedTableError(
            f"{snapshot.storage.location} cannot be adopted: {'; '.join(reasons)}. Nothing was changed. "
            "It can be read, and `lakewright migrate` builds a copy that we can write."
        )


def _as_if_adopted(snapshot: Snapshot, adopted: Adopted) -> Snapshot:
    return replace(snapshot, properties=snapshot.properties.adopting(adopted))


def _effective_options(snapshot: Snapshot, given: hudi.Options) -> dict[str, str]:
    """Combine what the table records with the job's options, which count where it records nothing."""
    recorded = by_present_name(snapshot.properties.values)
    for name in filter(given.__contains__, _IDENTIFYING_OPTIONS):
        ours, theirs = ([each.partition(":")[0] for each in names_in(side, name)] for side in (recorded, given))
        if ours != theirs:
            raise ConfigError(
                f"The options give {name}={given[name]:.200}, but {snapshot.storage.location} has "
                f"{','.join(ours) or 'none'}. Give the options of the job that writes this table."
            )
    of_the_job = {name: value for name, value in given.items() if name.startswith(_JOB_ONLY_OPTIONS)}
    return {**given, **recorded, **of_the_job}


def _notes(snapshot: Snapshot, options: hudi.Options, index: str, findings: RowFindings) -> Iterator[str]:
    """Say what we assumed, and where our writes will differ from the job's."""
    contract, properties = snapshot.contract, snapshot.properties
    if (
        contract.partition_by
        and hudi.INDEX not in options
        and index in ("", "BLOOM")
        and not findings.cross_partition_key
    ):
        yield (
            "The table does not record its index. We take a key to be unique within its partition, as Spark does by "
            f"default. If the job's index is global, give its {hudi.INDEX}."
        )
    if contract.partition_by and is_global(index):
        yield f"Its index is {index}, so a key is unique in the table. A row whose partition value changes moves."
    is_assumed = properties.adopted is not None and hudi.PAYLOAD not in {**options, **properties.adopted.options}
    if not properties.dialect.has_merge_modes and contract.compared and is_assumed:
        yield (
            f"The table does not record how rows merge. We take the highest {', '.join(contract.compared)} to win, as "
            f"Hudi 1 does. If the job lets the latest write win, as Hudi 0.15 does by default, give its {hudi.PAYLOAD}."
        )
    has_logs = contract.type == "merge_on_read"
    if has_logs and properties.dialect.logs_merge_by_ordering_field and contract.conventions.batch_order:
        yield (
            "The latest write wins. Among a key's log records, Hudi before 1.1 lets the highest "
            f"{', '.join(contract.conventions.batch_order)} win instead, whoever wrote them."
        )
    generator = properties.values.get("hoodie.table.keygenerator.type", "")
    spark_names_the_key = properties.dialect.complex_generator_names_single_key and "COMPLEX" in generator
    if spark_names_the_key and contract.conventions.names_single_key is False:
        yield (
            f"Its keys are stored as `7`, and we keep them so. On version 9 Spark spells them `{contract.key[0]}:7`, "
            "and would add a second row for each key that it writes."
        )
    if any(not rule.zone and rule.tick_ns for rule in contract.conventions.time_folders.values()):
        yield f"The table does not record its folders' time zone. We take UTC; else give {hudi.TIME_BASED}timezone."
