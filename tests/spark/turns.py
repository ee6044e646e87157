"""A table that Spark and we change in turn, with Spark's metadata table on. Every step ends with a comparison."""

import itertools
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

import lakewright as lw
from lakewright.commit.checkpoints import CheckpointMove
from lakewright.format.dialects import DIALECTS
from lakewright.metadata.properties import has_metadata_table
from lakewright.snapshot.snapshot import load_properties
from lakewright.storage import open_storage
from tests.spark.judge import RELEASES
from tests.spark.scenarios.keys import HIVE_STYLE
from tests.spark.scenarios.writing import SparkTable
from tests.support.foreign import LOCAL_INDEX
from tests.support.tables import ORDERS, batch, canonical, order

_METADATA_TABLE = {"hoodie.metadata.enable": "true", "hoodie.metadata.compact.max.delta.commits": "4"}
# Spark would spend most of each write on building again the statistics that we drop.
_NO_STATISTICS = {f"hoodie.metadata.index.{kind}.stats.enable": "false" for kind in ("column", "partition")}
_NO_SERVICES = dict.fromkeys(["hoodie.clean.automatic", "hoodie.archive.automatic", "hoodie.compact.inline"], "false")
_NO_SMALL_FILES = {"hoodie.parquet.small.file.limit": "0"}


@dataclass
class Model:
    """What the table must hold. It knows the rules, and nothing of files."""

    rows: dict = field(default_factory=dict)
    tombstones: dict = field(default_factory=dict)
    checkpoint: str | None = None

    def upsert(self, row, heeds_tombstones=True):
        key, floor = row["id"], self.tombstones.get(row["id"], 0) if heeds_tombstones else 0
        if row["seq"] >= (self.rows[key]["seq"] if key in self.rows else floor):
            self.rows[key] = row
            if not heeds_tombstones:
                self.tombstones.pop(key, None)

    def delete(self, key, seq=None):
        if key in self.rows and (seq is None or seq >= self.rows[key]["seq"]):
            self.tombstones[key] = max(self.rows.pop(key)["seq"], seq or 0, self.tombstones.get(key, 0))

    def drop(self, region):
        self.rows = {key: row for key, row in self.rows.items() if row["region"] != region}


def rows(keys, seq, region="eu"):
    return [order(key, seq, f"{key} at {seq}", region) for key in keys]


class Turns:
    """One handle of ours lives through it all, as in a stream, and a new one reads beside it."""

    def __init__(self, spark, folder, type, maker):
        self.spark, self.model, self.location = spark, Model(), str(Path(folder) / "orders")
        self.has_logs = type == "merge_on_read"
        self._options, self._batches = _METADATA_TABLE | _NO_SERVICES | _NO_SMALL_FILES, itertools.count(1)
        self._name = f"orders_{abs(hash(self.location))}"
        first = [*rows("abcdefgh", 10), *rows("uv", 10, "us"), *rows("p", 10, "in")]
        if maker == "spark":
            made = SparkTable(spark, self.location, HIVE_STYLE, type=type.upper(), columns=ORDERS)
            self._options = made.options | self._options | {"hoodie.table.name": "orders"}
            spark.write(self.location, batch(*first), "insert", self._options)
            lw.adopt(self.location, options=LOCAL_INDEX)
        else:
            contract = {"key": "id", "ordering": "seq", "partition_by": "region", "delete_marker": "deleted"}
            version = RELEASES[spark.release].table_version
            table = lw.Table.create(self.location, ORDERS, type=type, version=version, metadata_table=True, **contract)
            table.bulk_insert(batch(*first))
        for row in first:
            self.model.upsert(row)
        self.table = lw.Table.open(self.location, small_file_limit=0)
        self.service = self.table.maintenance
        self.timeline = Path(self.location, DIALECTS[self.table.contract.version].timeline_folder)
        self.agree("the first load")

    def we_upsert(self, *orders):
        """With a checkpoint, as a source's batch has."""
        move = CheckpointMove("feed", self.model.checkpoint, str(next(self._batches)))
        commit = self.table.upsert(batch(*orders), checkpoint=move)
        self.model.checkpoint = move.end
        for row in orders:
            self.model.upsert(row)
        self.agree(f"our upsert of {[(row['id'], row['seq']) for row in orders]}")
        return commit

    def we_delete(self, *orders):
        self.table.delete(batch(*orders))
        for row in orders:
            self.model.delete(row["id"], row["seq"])
        self.agree("our delete")

    def we_run(self, service, *arguments, **options):
        report = getattr(self.service, service)(*arguments, **options)
        self.agree(f"our {service}")
        return report

    def spark_upserts(self, *orders, options=None, statistics=False):
        self._write("upsert", orders, options, statistics)
        for row in orders:
            self.model.upsert(row, heeds_tombstones=False)
        self.agree(f"Spark's upsert of {[(row['id'], row['seq']) for row in orders]}")

    def spark_deletes(self, keys, options=None):
        self._write("delete", [self.model.rows[key] for key in keys], options)
        for key in keys:
            self.model.delete(key)
        self.agree(f"Spark's delete of {keys}")

    def spark_overwrites(self, *orders):
        self._write("insert_overwrite", orders)
        for key in [key for key, row in self.model.rows.items() if row["region"] == orders[0]["region"]]:
            self.model.delete(key)
        for row in orders:
            self.model.upsert(row, heeds_tombstones=False)
        self.agree("Spark's overwrite")

    def spark_drops(self, region):
        self._write("delete_partition", rows("x", 1, region))
        self.model.drop(region)
        self.agree("Spark's dropping of a partition")

    def spark_calls(self, procedure, back_to=None, **arguments):
        """`back_to` is a `saved` model."""
        options = _METADATA_TABLE | _NO_STATISTICS
        self.spark.sql(f"CREATE TABLE IF NOT EXISTS {self._name} USING hudi LOCATION '{self.location}'", options)
        given = ", ".join(f"{name} => '{value}'" for name, value in {"table": self._name, **arguments}.items())
        self.spark.sql(f"CALL {procedure}({given})", options)
        self.model = deepcopy(back_to or self.model)
        self.agree(f"Spark's {procedure}")

    def saved(self):
        return deepcopy(self.model)

    def operations(self, archived=False):
        history = self.table.history(summaries=True, archived=archived)
        return [each.summary.operation if each.summary else each.action for each in history]

    def agree(self, step):
        expected, fresh = canonical(batch(*self.model.rows.values())), lw.Table.open(self.location)
        assert fresh.contract == self.table.contract, f"the contract after {step}"
        assert fresh.checkpoints().get("feed") == self.model.checkpoint, f"the checkpoint after {step}"
        for handle in (self.table, fresh):
            assert canonical(handle.scan().to_arrow(), ORDERS) == expected, f"our rows after {step}"
        read = self.spark.read(self.location, options=_METADATA_TABLE)
        assert canonical(read, ORDERS) == expected, f"Spark's rows after {step}"
        if not has_metadata_table(load_properties(open_storage(self.location))):
            # Spark's restore drops a metadata table that was compacted since, and its next write builds it again.
            assert "rollback_to_savepoint" in step, f"the metadata table after {step}"
            return
        by_metadata_table, by_listing = self.spark.listings(self.location)
        assert by_metadata_table == by_listing != [], f"Spark's listings after {step}"

    def assert_sound(self):
        assert [each for each in self.table.history() if not each.completed] == []
        assert [each for each in self.service.doctor().findings if each.kind != "outside_writer"] == []

    def _write(self, operation, orders, options=None, statistics=False):
        options = self._options | ({} if statistics else _NO_STATISTICS) | (options or {})
        self.spark.write(self.location, batch(*orders), operation, options)
