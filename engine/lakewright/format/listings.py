"""In the metadata table's `files` partition, one record names the partitions, and one each partition's files."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import fastavro

from lakewright.format import bloom
from lakewright.format.hfile import HFile, encode_hfile
from lakewright.format.records import damage_as_value_error, record_schema

PARTITIONS = "__all_partitions__"  # the key under which partitions stand as files do
_ROOT = "."
_PARTITION_LIST, _FILE_LIST = 1, 2

# Each name's size, or None for one that is deleted.
Listing = Mapping[str, int | None]

# Without this, Java reads text into a class of Avro's own, which Hudi does not expect.
_AS_STRING = {"avro.java.string": "String"}
_FILE = {
    "type": "record",
    "name": "HoodieMetadataFileInfo",
    "fields": [{"name": "size", "type": "long"}, {"name": "isDeleted", "type": "boolean"}],
}
# Hudi's record has a field for each kind of index too, which is null when absent.
_KEY, _FILES = {"type": "string", **_AS_STRING}, ["null", {"type": "map", "values": _FILE, **_AS_STRING}]
_RECORD = record_schema("HoodieMetadataRecord", key=_KEY, type="int", filesystemMetadata=_FILES)
SCHEMA = json.dumps(_RECORD, separators=(",", ":"))


def key_of(partition: str) -> str:
    return partition or _ROOT


def partition_of(key: str) -> str:
    return "" if key == _ROOT else key


def encode_listings(listings: Iterable[tuple[str, Listing]]) -> tuple[bytes, int]:
    """Return an HFile of at least one listing, by key, and how many it has."""
    cells = []
    for key, listing in listings:
        files = {name: {"size": size or 0, "isDeleted": size is None} for name, size in listing.items()}
        record = {"key": key, "type": _PARTITION_LIST if key == PARTITIONS else _FILE_LIST, "filesystemMetadata": files}
        fastavro.schemaless_writer(value := io.BytesIO(), _parsed(SCHEMA), record)
        cells.append((key.encode(), value.getvalue()))
    info = {
        "schema": SCHEMA.encode(),
        "minRecordKey": min(cells)[0],
        "maxRecordKey": max(cells)[0],
        "bloomFilterTypeCode": bloom.TYPE.encode(),
    }
    return encode_hfile(cells, info, {"bloomFilter": bloom.ALWAYS_MAYBE.encode()}), len(cells)


def decode_listings(content: bytes, wanted: Callable[[str], bool], schema: str = "") -> Iterator[tuple[str, Listing]]:
    """Raise ValueError for damage. A log block's `schema` holds: the one in its HFile may not be the one it used."""
    file = HFile(content)
    with damage_as_value_error():
        parsed = _parsed(schema or file.info["schema"].decode())
        for key, value in file.cells():
            if wanted(key.decode()):
                record: Any = fastavro.schemaless_reader(io.BytesIO(value), parsed)
                files = (record["filesystemMetadata"] or {}).items()
                yield key.decode(), {name: None if each["isDeleted"] else each["size"] for name, each in files}


@lru_cache(maxsize=8)
def _parsed(schema: str) -> Any:
    return fastavro.parse_schema(json.loads(schema))
