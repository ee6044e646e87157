"""Table version 6, of Hudi 0.14 and 0.15, records no completion times, and names a log after its file slice."""

import json
from collections.abc import Callable, Iterable, Sequence

from lakewright.config.table import TableContract
from lakewright.format import layout, records
from lakewright.format.archive.log import ArchiveLog, ArchiveLogWriter
from lakewright.format.dialects.base import key_generator
from lakewright.format.dialects.version8 import Version8, payload_properties
from lakewright.format.file_names import DataFileName, timed_token
from lakewright.format.instants import AFTER_EVERY_TIME, Instant, metadata_time_after
from lakewright.format.log_file import BlockType

_GENERATOR_CLASSES = {"SIMPLE": "Simple", "COMPLEX": "Complex", "NON_PARTITION": "Nonpartitioned"}


class Version6(Version8):
    version = 6
    timeline_folder = layout.META
    open_archive = ArchiveLog
    archive_writer = ArchiveLogWriter
    has_merge_modes = False
    log_marker = "APPEND"
    first_metadata_commit = 10
    buckets_hash_key_name = False
    bucket_key_separators = "a comma or a colon"
    reads_row_after_unordered_delete = True

    def file_name(self, instant: Instant) -> str:
        if instant.state == "completed":
            return f"{instant.requested}.{instant.action}"
        if instant.action == "clustering":
            return f"{instant.requested}.replacecommit.{instant.state}"
        return super().file_name(instant)

    def encode_commit(self, schema: records.Record, record: records.Record) -> bytes:
        return json.dumps(record).encode()

    def fixed_completion(self, requested: str) -> str:
        """The order of request is the only order, so an instant may complete behind commits that readers have seen."""
        return requested

    def archived_request(self, completed: Instant, read_operation: Callable[[], str]) -> Instant:
        """Each state has an entry of its own, and a compaction is requested under another action than it completes."""
        return completed.as_requested(read_operation() if completed.action in ("commit", "deltacommit") else "")

    def log_name(self, name: DataFileName, slice_start: str, earlier_logs: Iterable[DataFileName]) -> DataFileName:
        last = max((log.log_version or 0 for log in earlier_logs if log.instant == slice_start), default=0)
        return DataFileName(name.file_id, slice_start, last + 1, timed_token(name.instant))

    def names_its_writer(self, name: DataFileName) -> bool:
        return name.log_version is None

    def compactions_tied_to_logs(self, pending: Iterable[Instant]) -> list[Instant]:
        return [instant for instant in pending if instant.action == "compaction"]

    def data_block_type(self, orders_by_text: bool) -> BlockType:
        """Avro is the one kind that all its readers know."""
        return BlockType.AVRO

    def metadata_table_properties(self) -> dict[str, str]:
        return _old_layout("org.apache.hudi.metadata.HoodieTableMetadataKeyGenerator")

    def metadata_compaction_time(self, outer: Sequence[Instant], own: Iterable[Instant], base: str) -> str | None:
        """The time promises that every earlier instant is in the new base file.

        Spark fails on any time but its own choice, unless a later delta commit follows.
        """
        first_pending = min((each.requested for each in outer if each.state != "completed"), default=AFTER_EVERY_TIME)
        times = [each.requested for each in own if each.completed and each.action == "deltacommit"]
        settled = [time for time in times if time < first_pending]
        if settled and (sparks_choice := f"{settled[-1]}001") > base:
            return sparks_choice
        return metadata_time_after(base) if times != settled else None

    def table_properties(self, contract: TableContract) -> dict[str, str]:
        generator = f"org.apache.hudi.keygen.{_GENERATOR_CLASSES[key_generator(contract)]}KeyGenerator"
        return payload_properties(contract) | _old_layout(generator)

    def spark_lock_provider(self, location: str) -> str:
        """Hudi 0.15 lacks the storage lock, and every write of its would fail."""
        return "InProcessLockProvider"

    def misread_bucket_keys(self, contract: TableContract, is_composite: bool) -> str:
        """Hudi 0.15 splits at every comma and colon."""
        if len(contract.key) > 1:
            return ","
        return super().misread_bucket_keys(contract, is_composite) if is_composite else ":"


def _old_layout(key_generator_class: str) -> dict[str, str]:
    return {
        "hoodie.timeline.layout.version": "1",
        "hoodie.table.keygenerator.class": key_generator_class,
        "hoodie.archivelog.folder": "archived",
    }
