"""Another engine's tables, laid down by hand: the test says how each key and folder is spelt."""

import json
import zlib
from collections import defaultdict
from pathlib import Path

import javaproperties
import pyarrow as pa
import pyarrow.parquet as pq

from lakewright.format import layout, records
from lakewright.format.dialects import DIALECTS
from lakewright.format.instants import Instant
from lakewright.schema.avro import to_avro
from lakewright.schema.meta import META_COLUMNS

LOADED = "20200101000000000"
LOCAL_INDEX = {"hoodie.index.type": "SIMPLE"}
MODEL = "org.apache.hudi.common.model"


def properties_of(path):
    return javaproperties.loads((Path(path) / layout.PROPERTIES).read_text("latin-1"))


def foreign_table(folder, schema, stored=(), values=None, *, version=9, type="MERGE_ON_READ", extra=None, **roles):
    """`stored` are (record key, folder, row), perhaps with a file id. `schema` is Arrow's, or Avro's as a dict."""
    path, roles = Path(folder) / "orders", {"key": "id", "ordering": "seq", "partition_by": ""} | roles
    avro = json.dumps(schema) if isinstance(schema, dict) else to_avro(schema, "orders")
    properties = {
        "hoodie.table.name": "orders",
        "hoodie.table.checksum": str(zlib.crc32(b".orders")),
        "hoodie.table.type": type,
        "hoodie.table.version": str(version),
        "hoodie.timeline.layout.version": "2" if version >= 8 else "1",
        "hoodie.table.timeline.timezone": "UTC",
        "hoodie.table.recordkey.fields": roles["key"],
        "hoodie.table.ordering.fields" if version >= 9 else "hoodie.table.precombine.field": roles["ordering"],
        "hoodie.table.partition.fields": roles["partition_by"],
        "hoodie.record.merge.mode": "EVENT_TIME_ORDERING" if version >= 8 else "",
        "hoodie.table.create.schema": avro,
    } | (values or {})
    (path / DIALECTS[version].timeline_folder).mkdir(parents=True)
    (path / layout.PROPERTIES).write_text(javaproperties.dumps({k: v for k, v in properties.items() if v}), "latin-1")
    files, stats = defaultdict(list), defaultdict(list)
    for key, partition, row, *file_id in stored:
        name = f"{file_id[0] if file_id else 'f1e2d3c4'}-1111-2222-3333-444444444444-0_0-1-1_{LOADED}.parquet"
        files[partition, name].append(dict(zip(META_COLUMNS, (LOADED, "0", key, partition, name), strict=True)) | row)
    for (partition, name), rows in files.items():
        (path / partition).mkdir(parents=True, exist_ok=True)
        (path / partition / layout.PARTITION_METADATA).write_text(f"commitTime={LOADED}\n")
        columns = pa.schema([*((meta, pa.string()) for meta in META_COLUMNS), *schema])
        pq.write_table(pa.Table.from_pylist(rows, columns), path / partition / name)
        stats[partition].append({"fileId": name.partition("_")[0], "path": layout.join(partition, name)})
    if stored:
        foreign_commit(path, LOADED, {"schema": avro, **(extra or {})}, stats)
    return path


def foreign_commit(path, time, extra, stats=None):
    properties = properties_of(path)
    version, on_read = int(properties["hoodie.table.version"]), properties["hoodie.table.type"] == "MERGE_ON_READ"
    record = {"operationType": "UPSERT", "partitionToWriteStats": stats or {}, "extraMetadata": extra}
    name = DIALECTS[version].file_name(Instant(time, "deltacommit" if on_read else "commit", "completed", time))
    content = records.encode(records.COMMIT, record) if version >= 8 else json.dumps(record).encode()
    (Path(path) / DIALECTS[version].timeline_folder / name).write_bytes(content)


def avro_record(**fields):
    members = [{"name": name, "type": kind} for name, kind in fields.items()]
    return {"type": "record", "name": "Order", "namespace": "com.shop", "fields": members}


def payload(name):
    return {"hoodie.compaction.payload.class": f"{MODEL}.{name}"}
