"""This module names the columns that Hudi, and we, put beside a user's."""

import pyarrow as pa

COMMIT_TIME = "_hoodie_commit_time"
COMMIT_SEQNO = "_hoodie_commit_seqno"
RECORD_KEY = "_hoodie_record_key"
PARTITION_PATH = "_hoodie_partition_path"
FILE_NAME = "_hoodie_file_name"
META_COLUMNS = (COMMIT_TIME, COMMIT_SEQNO, RECORD_KEY, PARTITION_PATH, FILE_NAME)

# Flink adds this one in changelog mode.
OPERATION = "_hoodie_operation"

# Hudi reads a row as a delete when a column of this name is true, whatever the table's settings.
HUDI_DELETE_MARKER = "_hoodie_is_deleted"

# Hudi Streamer stores these beside the row of a Debezium event.
DEBEZIUM_OPERATION = "_change_operation_type"
LSN = "_event_lsn"
BINLOG_COLUMNS = ("_event_bin_file", "_event_pos")
BINLOG_SEQUENCE = "_event_seq"
# A table may be ordered by these columns of Hudi Streamer's.
STREAMER_COLUMNS = (LSN, *BINLOG_COLUMNS, BINLOG_SEQUENCE, "_event_origin_ts_ms", "_upstream_event_processed_ts_ms")

# These are never stored. A dot is not valid in a column's name, so no user's column can clash.
DELETED = "lakewright.deleted"
KEY_HASH = "lakewright.key_hash"


def with_meta_columns(schema: pa.Schema) -> pa.Schema:
    return pa.schema([*(pa.field(name, pa.string()) for name in META_COLUMNS), *schema])


def nullable(schema: pa.Schema) -> pa.Schema:
    """Make every column nullable, as rows are in transit: a delete has no value even for a required column."""
    return pa.schema([field.with_nullable(True) for field in schema])
