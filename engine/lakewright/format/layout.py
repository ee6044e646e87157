"""These are the paths within a table's folder."""

from typing import Literal

META = ".hoodie"
PROPERTIES = f"{META}/hoodie.properties"
TIMELINE = f"{META}/timeline"
HISTORY = f"{TIMELINE}/history"
ARCHIVE = f"{META}/archived"
SCHEMAS = f"{META}/.schema"
HEARTBEATS = f"{META}/.heartbeat"
MARKERS = f"{META}/.temp"
PARTITION_METADATA = ".hoodie_partition_metadata"

# Ours. Hudi neither reads nor tidies this folder.
SIDE_FILES = f"{META}/lakewright"
ATTEMPTS = f"{SIDE_FILES}/attempts"
TOMBSTONES = f"{SIDE_FILES}/tombstones"
CHECKPOINTS = f"{SIDE_FILES}/checkpoints"
KEYS = f"{SIDE_FILES}/keys"
DIGESTS = f"{SIDE_FILES}/digests"
SCRATCH = f"{SIDE_FILES}/scratch"
STRAYS = f"{SIDE_FILES}/strays"
SPARE_PROPERTIES = f"{SIDE_FILES}/spare.properties"

MarkerKind = Literal["CREATE", "MERGE", "APPEND"]


def join(folder: str, name: str) -> str:
    """The root, which is also the one partition of a table without partitions, is the empty path."""
    return f"{folder}/{name}" if folder else name


def marker(instant: str, path: str, kind: MarkerKind) -> str:
    return f"{MARKERS}/{instant}/{path}.marker.{kind}"


def attempts(instant: str) -> str:
    return f"{ATTEMPTS}/{instant}"


def task_fence(instant: str, attempt: int) -> str:
    return f"{attempts(instant)}/open-{attempt}"


def stray_file(name: str) -> str:
    return f"{STRAYS}/{name}"


def tombstone_file(instant: str) -> str:
    return f"{TOMBSTONES}/{instant}.parquet"
