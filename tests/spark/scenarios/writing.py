"""The words scenarios are written in: a table that Spark writes, and rows for it."""

from datetime import UTC, datetime

import pyarrow as pa

from tests.spark.judge import RELEASES
from tests.spark.scenarios.files import TableFiles

PLAIN_COLUMNS = {
    "id": pa.string(),
    "seq": pa.int64(),
    "status": pa.string(),
    "amount": pa.int32(),
    "region": pa.string(),
}
COLUMNS = PLAIN_COLUMNS | {"_hoodie_is_deleted": pa.bool_()}
MERGE_ON_READ, COPY_ON_WRITE = "MERGE_ON_READ", "COPY_ON_WRITE"
MODEL = "org.apache.hudi.common.model"

COMPACT = {"hoodie.compact.inline": "true"}
SCHEDULE_COMPACTION = {"hoodie.compact.schedule.inline": "true"}
PARQUET_BLOCKS = {"hoodie.logfile.data.block.format": "parquet"}
BUCKETS = {"hoodie.index.type": "BUCKET", "hoodie.bucket.index.num.buckets": "2"}

# No service runs unless a scenario asks for it, and then it runs at once.
_QUIET = {
    "hoodie.metadata.enable": "false",
    "hoodie.clean.automatic": "false",
    "hoodie.archive.automatic": "false",
    "hoodie.compact.inline": "false",
    "hoodie.compact.inline.max.delta.commits": "1",
    # Otherwise a write folds its updates into a small base file, and leaves no log.
    "hoodie.parquet.small.file.limit": "0",
    "hoodie.write.markers.type": "DIRECT",
    **{f"hoodie.{write}.shuffle.parallelism": "1" for write in ("insert", "upsert", "bulkinsert", "delete")},
}


def row(id, seq, region="eu", **fields):
    """Each version of a key differs in status and amount, unless they are given."""
    defaults = {"status": f"{id} at {seq}", "amount": seq, "_hoodie_is_deleted": False}
    return {"id": id, "seq": seq, "region": region, **defaults, **fields}


def rows(ids, seq, region="eu", **fields):
    return [row(id, seq, region, **fields) for id in ids]


def deletion(id, seq, region="eu", **fields):
    return row(id, seq, region, _hoodie_is_deleted=True, **fields)


def payload(name):
    return {"hoodie.datasource.write.payload.class": f"{MODEL}.{name}"}


def merge_mode(name):
    return {"hoodie.write.record.merge.mode": name}


def key_generator(name):
    return {"hoodie.datasource.write.keygenerator.class": f"org.apache.hudi.keygen.{name}KeyGenerator"}


class SparkTable(TableFiles):
    """Merges by event time, unless `merge` gives other options."""

    def __init__(
        self,
        judge,
        path,
        options=None,
        *,
        type=MERGE_ON_READ,
        columns=COLUMNS,
        key="id",
        ordering="seq",
        partition_by="region",
        merge=None,
    ):
        super().__init__(path)
        self.judge = judge
        self.name = self.path.parent.name
        self.columns = columns
        if merge is None:
            has_modes = RELEASES[judge.release].table_version > 6
            merge = merge_mode("EVENT_TIME_ORDERING") if has_modes else payload("DefaultHoodieRecordPayload")
        fields = {"recordkey": key, "precombine": ordering, "partitionpath": partition_by}
        self.options = {
            **_QUIET,
            "hoodie.table.name": self.name,
            "hoodie.datasource.write.table.type": type,
            **{f"hoodie.datasource.write.{role}.field": names for role, names in fields.items() if names},
            **merge,
            **(options or {}),
        }

    def write(self, operation, rows, options=None):
        given = pa.Table.from_pylist(rows, pa.schema(self.columns))
        self.judge.write(self.path, given, operation, self.options | (options or {}))

    def insert(self, *rows, options=None):
        self.write("insert", list(rows), options)

    def upsert(self, *rows, options=None):
        self.write("upsert", list(rows), options)

    def delete(self, *rows, options=None):
        self.write("delete", list(rows), options)

    def sql(self, statement, options=None):
        """Run a statement in which `{table}` stands for this table."""
        options = {name: value for name, value in self.options.items() if ".datasource." not in name} | (options or {})
        del options["hoodie.table.name"]
        self.judge.sql(f"CREATE TABLE IF NOT EXISTS {self.name} USING hudi LOCATION '{self.path}'", options)
        self.judge.sql(f"REFRESH TABLE {self.name}", options)
        self.judge.sql(statement.format(table=self.name), options)

    def undo_completion(self):
        """Leave the newest commit as a writer does that stops just short of it. Returns a function to complete it."""
        commit = self.commits()[-1]
        content = commit.file.read_bytes()
        commit.file.unlink()
        _drop_checksum(commit.file)

        def complete():
            now = datetime.now(UTC).strftime("%Y%m%d%H%M%S%f")[:-3]
            commit.file.with_name(f"{commit.requested}_{now}.{commit.action}").write_bytes(content)

        return complete

    def tear(self, file):
        """Leave a file as a writer does that dies in the middle of it."""
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        _drop_checksum(file)


def _drop_checksum(file):
    file.with_name(f".{file.name}.crc").unlink(missing_ok=True)
