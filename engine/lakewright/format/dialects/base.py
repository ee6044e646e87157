"""This module declares every operation that depends on the table version, as the newest version does it."""

from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from lakewright.config.table import TableContract
from lakewright.format import layout, records
from lakewright.format.archive.base import Archive
from lakewright.format.archive.history import History, HistoryWriter
from lakewright.format.archive.log import ArchiveLogWriter
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.format.log_file import BlockType
from lakewright.schema.roles import check_roles


class Dialect:
    """This is table version 9, of Hudi 1.1. Each older dialect overrides what its version does otherwise."""

    version = 9
    timeline_folder = layout.TIMELINE
    open_archive: type[Archive] = History
    archive_writer: type[HistoryWriter | ArchiveLogWriter] = HistoryWriter
    has_merge_modes = True  # without them, only a payload class says how rows merge
    log_marker: layout.MarkerKind = "CREATE"
    first_metadata_commit = 0  # the number from which Hudi counts the commits that build a metadata table

    # What the Hudi release that goes with the version does.
    complex_generator_names_single_key = True  # it spells a key of one column as `id:7`
    buckets_hash_key_name = True  # the bucket index hashes all of `id:7`
    bucket_key_separators = "a comma and a colon"  # what makes the bucket index split a key in the wrong place
    logs_merge_by_ordering_field = False  # even where the latest commit should win
    reads_row_after_unordered_delete = True  # in the logs of one slice

    # The timeline.

    def file_name(self, instant: Instant) -> str:
        if instant.state == "completed":
            return f"{instant.requested}_{instant.completed}.{instant.action}"
        if (instant.action, instant.state) == ("commit", "inflight"):
            return f"{instant.requested}.inflight"
        return f"{instant.requested}.{instant.action}.{instant.state}"

    def path_of(self, instant: Instant) -> str:
        return layout.join(self.timeline_folder, self.file_name(instant))

    def inflight_content(self, instant: Instant, read_plan: Callable[[], bytes]) -> bytes:
        return b""

    def encode_commit(self, schema: records.Record, record: records.Record) -> bytes:
        return records.encode(schema, record)

    def fixed_completion(self, requested: str) -> str | None:
        """Return the completion time that a pending instant is bound to have, or None if it will sort after all."""
        return None

    def archived_request(self, completed: Instant, read_operation: Callable[[], str]) -> Instant:
        """Return the requested instant that is archived with a completed one. The history stores only its plan."""
        return completed.pending("requested")

    # Log files.

    def log_name(self, name: DataFileName, slice_start: str, earlier_logs: Iterable[DataFileName]) -> DataFileName:
        """Return the name of a slice's next log. `name` has its file id, and its writer's instant and token."""
        return DataFileName(name.file_id, name.instant, 1, name.token)

    def names_its_writer(self, name: DataFileName) -> bool:
        """Return whether a file's name proves which instant wrote it. If not, only its blocks or a commit can tell."""
        return True

    def compactions_tied_to_logs(self, pending: Iterable[Instant]) -> list[Instant]:
        """Return the pending compactions that new logs are named after, and whose plans may name uncommitted logs."""
        return []

    def data_block_type(self, orders_by_text: bool) -> BlockType:
        """Spark takes a Parquet block's ordering text from a buffer that the next row overwrites, so text gets Avro."""
        return BlockType.AVRO if orders_by_text else BlockType.PARQUET

    # The metadata table.

    def metadata_table_properties(self) -> dict[str, str]:
        return {
            "hoodie.table.initial.version": str(self.version),
            "hoodie.timeline.layout.version": "2",
            "hoodie.table.keygenerator.type": "HOODIE_TABLE_METADATA",
            "hoodie.record.merge.mode": "CUSTOM",
            "hoodie.record.merge.strategy.id": "00000000-0000-0000-0000-000000000000",
        }

    def metadata_compaction_time(self, outer: Sequence[Instant], own: Iterable[Instant], base: str) -> str | None:
        """Return a time that no instant can take, at which to compact the metadata table's base file of time `base`.

        `outer` are the table's instants, and `own` the metadata table's. It takes the logs that completed before.
        """
        return max((instant.completed for instant in outer if instant.completed), default=None)

    # Properties and schemas.

    def table_properties(self, contract: TableContract) -> dict[str, str]:
        """Return those properties of a new table that each version spells in its own way."""
        return {
            "hoodie.timeline.layout.version": "2",
            "hoodie.table.keygenerator.type": key_generator(contract),
            "hoodie.record.merge.mode": merge_mode(contract),
            "hoodie.table.ordering.fields": ",".join(contract.ordering),
        }

    def records_merge_rule(self, contract: TableContract) -> bool:
        """Hudi stores how rows merge, but without merge modes a copy-on-write table leaves that to its writer."""
        return self.has_merge_modes or contract.type != "copy_on_write"

    def check_roles(self, schema: pa.Schema, contract: TableContract) -> None:
        """Raise unless each column that the contract names can play its role in this version."""
        check_roles(schema, contract)

    def check_new_columns(self, schema: pa.Schema, stored: pa.Schema | None = None) -> None:
        """Raise for a type that the version's readers do not know, unless the table has `stored` it already."""

    def storable_type(self, kind: pa.DataType) -> pa.DataType:
        """Return the nearest type that `check_new_columns` accepts."""
        return kind

    # Spark.

    def spark_lock_provider(self, location: str) -> str:
        """Hudi's storage lock has no client for a local disk."""
        return "StorageBasedLockProvider" if "://" in location else "InProcessLockProvider"

    def write_survives_compaction(self, contract: TableContract) -> bool:
        """Return whether Spark's write still commits if a compaction of its file groups is planned meanwhile."""
        return True

    def misread_bucket_keys(self, contract: TableContract, is_composite: bool) -> str:
        """Return a pattern of the key values that Hudi's bucket index splits wrongly, as it looks for `,` and `:`."""
        return "(?s),.*:" if len(contract.key) > 1 else f"(?s)^{contract.key[0]}:.*,|,{contract.key[0]}:"


def key_generator(contract: TableContract) -> str:
    if not contract.partition_by:
        return "NON_PARTITION"
    return "COMPLEX" if len(contract.key) > 1 or len(contract.partition_by) > 1 else "SIMPLE"


def merge_mode(contract: TableContract) -> str:
    """Under our other rules the writer stores whole rows, so the last one written is right."""
    by_event_time = contract.merge_spec.readers_compare_ordering and contract.ordering
    return "EVENT_TIME_ORDERING" if by_event_time else "COMMIT_TIME_ORDERING"
