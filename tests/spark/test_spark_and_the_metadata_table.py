"""Each release of Hudi reads and carries on a metadata table that we kept, and trusts our bloom filters."""

import base64
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import lakewright as lw
from lakewright.commit.properties_file import update_properties
from lakewright.format.dialects import DIALECTS
from lakewright.metadata.properties import unmaintained_indexes
from lakewright.snapshot.snapshot import load_properties
from lakewright.storage import LocalStorage
from tests.spark.judge import REFERENCE, RELEASES
from tests.spark.sample import full
from tests.support.faults import Killed, dying_at, is_commit_point
from tests.support.tables import ORDERS, batch, canonical, create_orders, order

pytestmark = [
    pytest.mark.spark,
    pytest.mark.parametrize(
        "judge", [pytest.param(r, marks=[] if r == REFERENCE else [full]) for r in RELEASES], indirect=True
    ),
]

NO_SERVICES = dict.fromkeys(["hoodie.clean.automatic", "hoodie.archive.automatic", "hoodie.compact.inline"], "false")
COMPACT_METADATA = {"hoodie.metadata.compact.max.delta.commits": "1"}
ARCHIVE = {
    "hoodie.clean.automatic": "true",
    "hoodie.cleaner.commits.retained": "1",
    "hoodie.archive.automatic": "true",
    "hoodie.keep.min.commits": "2",
    "hoodie.keep.max.commits": "3",
    "hoodie.commits.archival.batch": "1",
}
INDEXES = {
    "hoodie.metadata.record.index.enable": "true",
    "hoodie.metadata.record.index.min.filegroup.count": "1",
    "hoodie.metadata.record.index.max.filegroup.count": "1",
    "hoodie.metadata.index.column.stats.enable": "true",
}


class Orders:
    def __init__(self, spark, folder, type="merge_on_read", **settings):
        version = RELEASES[spark.release].table_version
        settings = {"metadata_table": True, "small_file_limit": 0, "outside_writers": "take_turns", **settings}
        self.table = create_orders(folder, type, version=version, **settings)
        self.spark, self.location, self.services = spark, self.table.location, self.table.maintenance
        self.storage, self.rows, self._seq = LocalStorage(Path(self.location)), {}, 0

    def newer(self, keys, region="eu"):
        self._seq += 1
        self.rows |= {key: order(key, self._seq, region=region) for key in keys}
        return batch(*(self.rows[key] for key in keys))

    def write(self, keys, region="eu"):
        return self.table.upsert(self.newer(keys, region))

    def spark_writes(self, keys, options=None):
        self.spark.write(self.location, self.newer(keys), options=NO_SERVICES | (options or {}))

    def kept(self, pattern):
        return {path.name for path in Path(self.location, ".hoodie/metadata").glob(pattern)}

    def assert_same_listings(self):
        by_metadata_table, by_listing = self.spark.listings(self.location)
        assert set(by_metadata_table) ^ set(by_listing) == set()
        assert by_listing

    def assert_all_agree(self, **query):
        self.assert_same_listings()
        expected = canonical(batch(*self.rows.values()))
        options = {"hoodie.metadata.enable": "true", "hoodie.enable.data.skipping": "true"}
        assert canonical(self.spark.read(self.location, options=options, **query), ORDERS) == expected
        assert canonical(self.table.scan().to_arrow()) == expected
        assert self.services.doctor().findings == ()


def test_spark_lists_the_same_files_after_each_step_and_then_compacts_it(judge, tmp_path):
    orders = Orders(judge, tmp_path)
    services = orders.services
    orders.write("abc")
    orders.write("uv", "ünï cödé " * 4)
    saved, rows = orders.write("ad").requested, dict(orders.rows)
    for step in [
        lambda: services.savepoint(saved),
        lambda: orders.write("ab"),
        services.compact_logs,
        services.compact,
        lambda: services.cluster("status"),
        lambda: services.clean(retain_commits=1),
        lambda: services.restore(saved),
        lambda: services.release_savepoint(saved),
        lambda: orders.table.insert_overwrite(batch(*(rows[key] for key in "abcd"))),
        lambda: orders.table.upsert(batch(order("x", 1, region="asia"))),
        lambda: orders.table.delete_partitions(["region=asia"]),
        lambda: orders.table.upsert(batch(rows["a"])),
        lambda: services.clean(retain_commits=1),
        lambda: services.archive(1),
    ]:
        step()
        orders.assert_same_listings()
    orders.rows = rows
    orders.write("ae")

    ours = orders.kept("files/*.hfile")
    orders.spark_writes("af", COMPACT_METADATA)
    assert orders.kept("files/*.hfile") - ours
    orders.write("fg")
    orders.assert_all_agree()


@full
def test_spark_archives_and_restores_after_we_have_archived_it(judge, tmp_path):
    orders = Orders(judge, tmp_path, "copy_on_write")
    for _ in range(44):
        orders.write("ab")
    assert orders.kept(".hoodie/archived/.commits*") | orders.kept(".hoodie/timeline/history/*.parquet")
    orders.assert_same_listings()
    if judge.release == "0.15.0":  # Trino and Athena read it with HBase's classes
        through_hbase = {"hoodie.metadata.enable": "true", "_hoodie.hfile.use.native.reader": "false"}
        assert judge.read(orders.location, options=through_hbase).num_rows == 2

    active = orders.kept(".hoodie/**/*.deltacommit")
    orders.spark_writes("ac", COMPACT_METADATA | ARCHIVE)
    saved, rows = orders.write("ad").requested, dict(orders.rows)
    orders.spark_writes("ae", ARCHIVE | {"hoodie.cleaner.commits.retained": "3"})
    assert active - orders.kept(".hoodie/**/*.deltacommit")
    orders.write("af")
    orders.assert_same_listings()

    orders.services.savepoint(saved)
    judge.sql(f"CREATE TABLE restored USING hudi LOCATION '{orders.location}'")
    judge.sql(f"CALL rollback_to_savepoint(table => 'restored', instant_time => '{saved}')")
    orders.rows = rows
    orders.write("g")
    orders.assert_all_agree()


@full
@pytest.mark.parametrize("before", ["its own commit", "the table's commit"])
def test_spark_carries_on_after_a_write_and_a_compaction_of_ours_died(judge, tmp_path, before):
    def is_last(method, path):
        return is_commit_point(method, path.removeprefix(".hoodie/metadata/") if before == "its own commit" else path)

    orders = Orders(judge, tmp_path)
    orders.write("ab")
    orders.write("a")
    for work in (lambda table: table.maintenance.compact(), lambda table: table.upsert(batch(order("z", 9)))):
        with pytest.raises(Killed):
            work(dying_at(orders.table, is_last))

    alone = {"hoodie.write.concurrency.mode": "single_writer", "hoodie.cleaner.policy.failed.writes": "EAGER"}
    update_properties(orders.storage, alone)
    orders.spark_writes("bc", {"hoodie.compact.inline": "true"})

    assert [each for each in orders.table.history() if not each.completed] == []
    orders.assert_same_listings()
    orders.write("ad")
    orders.write("b")
    assert orders.services.archive(1).archived
    orders.spark_writes("d")  # straight after our compaction of it
    orders.assert_all_agree()


@full
def test_spark_finishes_a_compaction_of_it_in_which_we_died(judge, tmp_path):
    orders = Orders(judge, tmp_path)
    for _ in range(10):
        orders.write("a")
    with pytest.raises(Killed):
        dying_at(orders.table, lambda _, path: path.endswith(".commit")).upsert(batch(order("z", 9)))
    assert len(orders.kept("files/*.hfile")) == 2
    assert not orders.kept(".hoodie/**/*.commit")

    orders.spark_writes("ab")

    assert orders.kept(".hoodie/**/*.commit")
    orders.services.rollback()
    orders.assert_all_agree()


@full
def test_we_roll_back_a_write_of_sparks_that_died_between_its_two_commits(judge, tmp_path):
    orders = Orders(judge, tmp_path)
    orders.write("ab")
    rows = dict(orders.rows)
    orders.spark_writes("az")
    time, timeline = orders.table.history()[-1].requested, DIALECTS[orders.table.contract.version].timeline_folder
    for path in Path(orders.location, timeline).glob(f"{time}*"):
        if path.suffix == ".deltacommit":
            orders.storage.delete(f"{timeline}/{path.name}")
        else:
            os.utime(path, (0, 0))

    assert orders.services.rollback(outside=True).rolled_back == (time,)

    orders.rows = rows
    orders.assert_same_listings()
    orders.write("a")
    orders.write("c")
    assert orders.services.archive(1).archived
    orders.assert_all_agree()


@full
def test_indexes_are_dropped_and_spark_builds_them_again_with_our_keys(judge, tmp_path):
    orders = Orders(judge, tmp_path, metadata_table=False)
    update_properties(orders.storage, {"hoodie.metadata.enable": None, "hoodie.index.type": "RECORD_INDEX"})
    orders.write("ab")
    for ours, sparks in [("c", "a"), ("d", "ce")]:
        orders.spark_writes(sparks, INDEXES | COMPACT_METADATA)
        assert {"column_stats", "record_index"} <= set(unmaintained_indexes(load_properties(orders.storage)))
        orders.assert_all_agree(where="seq > 0")
        orders.write(f"a{ours}")
        assert orders.kept("[a-z]*") == {"files"}
    orders.assert_all_agree(where="seq > 0")


def test_sparks_bloom_index_finds_keys_that_java_and_arrow_sort_differently(judge, tmp_path):
    orders = Orders(judge, tmp_path, "copy_on_write", metadata_table=False)
    update_properties(orders.storage, {"hoodie.index.type": "GLOBAL_BLOOM"})
    keys = ["z", "\uff21", "\U0001f600", *(f"z{'é' * (n % 9)}{n}" for n in range(200))]
    orders.write(keys)
    footer = pq.read_metadata(Path(orders.location, orders.table.file_slices()[0].base.path)).metadata
    assert footer[b"hoodie_max_record_key"].decode() == "\uff21"
    bits = base64.b64decode(footer[b"org.apache.hudi.bloomfilter"])
    assert sum(map(int.bit_count, bits)) < 0.3 * 8 * len(bits), "it rules most keys out"

    theirs = ["zz", "\uff22", "\U0001f601"]
    orders.spark_writes(keys + theirs, {"hoodie.parquet.small.file.limit": "0"})
    assert canonical(lw.Table.open(orders.location).scan().to_arrow()) == canonical(batch(*orders.rows.values()))

    orders.write(keys + theirs)
    assert canonical(judge.read(orders.location), ORDERS) == canonical(batch(*orders.rows.values()))
