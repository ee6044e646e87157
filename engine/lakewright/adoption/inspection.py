"""An inspection decides what we would record of another engine's table. It reads, and changes nothing."""

from collections.abc import Iterator
from dataclasses import replace

from lakewright.adoption import compatibility, hudi
from lakewright.adoption.indexes import BucketInference, index_type, is_global
from lakewright.adoption.merge_rule import infer_merge, unrecorded_merge_options
from lakewright.adoption.row_scan import scan_rows
from lakewright.config.conventions import Conventions
from lakewright.config.table import TableContract
from lakewright.errors import ConfigError
from lakewright.format.merge_settings import names_in
from lakewright.format.properties import Adopted, TableProperties
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot

_INDEX_OPTIONS = (hudi.INDEX, "hoodie.index.class", hudi.BUCKETS, hudi.BUCKET_COLUMNS)
_JOB_ONLY_OPTIONS = (*_INDEX_OPTIONS, hudi.PARTITION_FIELDS, hudi.TIME_BASED)


class Inspection:
    """This infers a table's settings, with the help of the options that are `given` for its job.

    It raises UnsupportedTableError if not even services can run on the table.
    """

    def __init__(self, snapshot: Snapshot, given: hudi.Options) -> None:
        earlier = snapshot.properties.adopted
        given = {**(earlier.options if earlier else {}), **given}
        job_only = {name: value for name, value in given.items() if name.startswith(_JOB_ONLY_OPTIONS)}
        recorded = hudi.by_present_name(snapshot.properties.values)
        _require_same_table(snapshot, recorded, given)
        self._options = {**given, **recorded, **job_only}
        self._to_record = job_only | unrecorded_merge_options(snapshot.properties, snapshot.schema, given)
        self._snapshot = replace(snapshot, properties=snapshot.properties.adopting(Adopted(options=self._to_record)))
        compatibility.require_supported(self._snapshot, self._options)
        # What an earlier adoption learnt still holds, unless that one left the table's rows to its job.
        self._conventions = dict(earlier.conventions) if earlier and not earlier.write_refusal else {}
        self._index = index_type(self._snapshot, self._options)
        self._earlier_scope = earlier.settings.get("key_scope") if earlier and not earlier.write_refusal else None
        self._cross_partition_key: str | None = None
        self._partitions_with_rows, self._has_learnt_scope = 0, False
        self.write_blockers: list[str] = []

    def infer(self, services_only: bool) -> Adopted:
        """Return what to record of the table, and collect the `write_blockers`."""
        snapshot, properties = self._snapshot, self._snapshot.properties
        merge = infer_merge(properties.merging, snapshot.schema)
        key = names_in(properties.values, "hoodie.table.recordkey.fields") or (RECORD_KEY,)
        contract = properties.adopting(Adopted(key=key, ordering=merge.ordering)).contract
        self.write_blockers += compatibility.write_blockers(snapshot, contract, self._options)
        buckets = BucketInference(contract, self._options) if self._index == "BUCKET" else None
        if not self.write_blockers and (buckets or not services_only):
            self._learn_from_rows(contract, buckets)
        if properties.partitioning.dropped:
            self._conventions["dropped_columns"] = contract.partition_columns
        settings = {
            "merge": merge.rule,
            "key_scope": "partition" if buckets else self._key_scope(contract, services_only),
            "buckets": self._count_buckets(buckets) if buckets else None,
            "concurrency": self._bucket_concurrency(merge.rule) if buckets else "optimistic",
        }
        return Adopted(
            key=key,
            ordering=merge.ordering,
            version=contract.version,
            settings=settings,
            conventions=Conventions(**self._conventions | merge.conventions),
            options=self._to_record | ({hudi.INDEX: self._index} if self._index else {}),
        )

    def _learn_from_rows(self, contract: TableContract, buckets: BucketInference | None) -> None:
        options, has_global_index = self._options, is_global(self._index)
        found = scan_rows(self._snapshot, contract, options, self._conventions, buckets, has_global_index)
        self._conventions, blockers, self._cross_partition_key, self._partitions_with_rows = found
        self.write_blockers += blockers
        if (key := self._cross_partition_key) and has_global_index:
            if hudi.INDEX in options:
                self.write_blockers.append(f"its index is global, yet the key {key!r:.80} is in several partitions")
            self._index = options.get(hudi.INDEX, "")

    def _key_scope(self, contract: TableContract, services_only: bool) -> str:
        """Take it from the index, or else from the keys. If neither tells, ask."""
        if is_global(self._index) or not contract.partition_by:
            return "table"
        is_known = hudi.INDEX in self._options or self._index not in ("", "BLOOM") or self._cross_partition_key
        # A row cannot move if its key says where it is.
        if is_known or set(contract.partition_columns) <= set(contract.key) or services_only or self.write_blockers:
            return "partition"
        if self._earlier_scope:
            return str(self._earlier_scope)
        self._has_learnt_scope = self._partitions_with_rows > 1
        if not self._has_learnt_scope:
            self.write_blockers.append(
                "its rows lie in too few partitions to tell where a key is unique; give "
                f"--option {hudi.INDEX}=GLOBAL_SIMPLE for the whole table, or SIMPLE for each partition"
            )
        return "table"

    def _count_buckets(self, buckets: BucketInference) -> int:
        conclusion = buckets.conclusion()
        if isinstance(conclusion, str):
            self.write_blockers.append(conclusion)
            # Services need only know that there are buckets.
            in_use = {each.file_id[:8] for each in self._snapshot.latest_slices}
            return hudi.whole_number(self._options, hudi.BUCKETS) or len(in_use) or 1
        count, hashing = conclusion
        self._conventions |= hashing._asdict()
        if not self.write_blockers:
            self._to_record |= {hudi.BUCKETS: str(count), hudi.BUCKET_COLUMNS: ",".join(hashing.bucket_columns)}
        return count

    def _bucket_concurrency(self, merge_rule: str) -> str:
        # Under non-blocking concurrency a bucket's file id lacks its random part.
        has_fixed_ids = any(each.file_id[8:].startswith("-0000-0000-0000-") for each in self._snapshot.latest_slices)
        if has_fixed_ids or self._options.get(hudi.CONCURRENCY, "").upper().startswith("NON_BLOCKING"):
            if merge_rule != "partial":
                return "non_blocking"
            self.write_blockers.append("its writers fill in columns without blocking each other, which ours cannot")
        return "optimistic"

    def notes(self, adopted: TableProperties) -> Iterator[str]:
        """Say what we assumed, and where our writes to the `adopted` table will differ from the job's."""
        contract, dialect, index = adopted.contract, adopted.dialect, self._index
        conventions = contract.conventions
        if self._has_learnt_scope:
            yield (
                "The table does not record its index. No key is in two partitions, so we keep each key unique in the "
                f"table, and a row whose partition value changes moves. If keys may repeat, give {hudi.INDEX}=SIMPLE."
            )
        if contract.partition_by and is_global(index):
            yield f"Its index is {index}, so a key is unique in the table. A row whose partition value changes moves."
        if not dialect.has_merge_modes and contract.compared and hudi.PAYLOAD not in self._options | self._to_record:
            yield (
                f"The table does not record how rows merge. We take the highest {', '.join(contract.compared)} to win, "
                "as Hudi 1 does. If the job lets the latest write win, as Hudi 0.15 does by default, give its "
                f"{hudi.PAYLOAD}."
            )
        if contract.type == "merge_on_read" and dialect.logs_merge_by_ordering_field and conventions.batch_order:
            yield (
                "The latest write wins. Among a key's log records, Hudi before 1.1 lets the highest "
                f"{', '.join(conventions.batch_order)} win instead, whoever wrote them."
            )
        is_complex = "COMPLEX" in adopted.values.get("hoodie.table.keygenerator.type", "")
        if is_complex and dialect.complex_generator_names_single_key and conventions.names_single_key is False:
            yield (
                "Its keys are stored as `7`, and we keep them so. On version 9 Spark spells them "
                f"`{contract.key[0]}:7`, and would add a second row for each key that it writes."
            )
        if any(not rule.zone and rule.tick_ns for rule in conventions.time_folders.values()):
            yield f"The table does not record its folders' time zone. We take UTC; else give {hudi.TIME_BASED}timezone."


def _require_same_table(snapshot: Snapshot, recorded: hudi.Options, given: hudi.Options) -> None:
    """Refuse a job that disagrees with the table on its key or partitions, as it is some other table's."""
    for name in filter(given.__contains__, (hudi.RECORD_KEY_FIELDS, hudi.PARTITION_FIELDS)):
        ours, theirs = ([each.partition(":")[0] for each in names_in(side, name)] for side in (recorded, given))
        if ours != theirs:
            raise ConfigError(
                f"The options give {name}={given[name]:.200}, but {snapshot.storage.location} has "
                f"{','.join(ours) or 'none'}. Give the options of the job that writes this table."
            )
