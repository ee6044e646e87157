"""Moves, key scopes, buckets, partition values, and replacing partitions."""

import math
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import TABLE_TYPES, batch, canonical, create_orders, files_in, order, state

both_types = pytest.mark.parametrize("type", TABLE_TYPES)


def test_the_group_that_a_key_moved_out_of_goes_first_in_the_next_compaction(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("mover", 1, region="us"), *(order(f"k{n}", 1) for n in range(500))))
    table.upsert(batch(order("mover", 2, region="eu"), *(order(f"k{n}", 2) for n in range(500))))
    assert state(table, view="read_optimized", where="id = 'mover'") == [("mover", 1), ("mover", 2)]

    planned = table.maintenance.compact().instant.requested
    plan = Path(table.location, f".hoodie/timeline/{planned}.compaction.requested").read_bytes()
    assert plan.index(b"region=us") < plan.index(b"region=eu")


@both_types
@pytest.mark.parametrize("layout", [{"key_scope": "partition"}, {"buckets": 3}], ids=str)
def test_a_key_may_be_unique_only_within_its_partition(tmp_path, type, layout):
    table = create_orders(tmp_path, type, **layout)
    table.upsert(batch(order("a", 5, region="eu"), order("a", 1, region="us")))
    table.delete(pa.table({"id": ["a"], "region": ["eu"]}))
    table.upsert(batch(order("a", 2, region="eu"), order("a", 2, region="us")))
    assert state(table, ["seq", "region"]) == [(2, "us")]
    with pytest.raises(lw.DataError, match="lack the partition column 'region'"):
        table.delete(pa.table({"id": ["a"]}))


@both_types
def test_a_bucket_is_one_file_group_chosen_by_javas_hash(tmp_path, type):
    def java_bucket(key):
        units, hashed = memoryview(key.encode("utf-16-le")).cast("H"), 0
        for unit in units:
            hashed = (31 * hashed + unit) % 2**32
        return ((31 + hashed) & 0x7FFFFFFF) % 5

    keys = ["é", "Ａ", "😀x", "z" * 300, *map(str, range(60))]  # noqa: RUF001
    table = create_orders(tmp_path, type, buckets=5, max_file_size=1000)
    table.upsert(batch(*(order(key, 1) for key in keys[::2])))
    table.upsert(batch(*(order(key, 2) for key in keys)))
    assert len(table.file_slices()) == 5
    assert {key: int(name[:8]) for key, name in state(table, ["id", "_hoodie_file_name"])} == {
        key: java_bucket(key) for key in keys
    }


VALUES = [
    pa.array(["north/east", "north", "5%", "<a>", "../../out", "/", ".", " ", "", None, "__HIVE_DEFAULT_PARTITION__"]),
    pa.array([date(2026, 3, 1), None]),
    pa.array([1.0, -2.5, 1e20, math.nan, None]),
    pa.array([Decimal("1.50"), Decimal("-0.01"), None]),
    pa.array([datetime(2026, 3, 1, 10, 0, 0, 5, tzinfo=UTC), None]),
]


@both_types
@pytest.mark.parametrize("values", VALUES, ids=lambda values: str(values.type))
def test_partition_values_come_back_exactly_and_stay_in_the_tables_folder(tmp_path, type, values):
    rows = pa.table({"id": range(len(values)), "p": values})
    table = lw.Table.create(tmp_path / "lake/t", rows.schema, key="id", partition_by="p", type=type)
    table.upsert(rows)
    table.upsert(rows)
    assert canonical(table.scan().to_arrow()) == canonical(rows)
    assert {path.parent.parent for path in tmp_path.rglob("*.parquet")} == {tmp_path / "lake/t"}
    for row in rows.filter(pa.compute.equal(values, values)).to_pylist():
        assert table.scan(where=pa.compute.field("p") == row["p"]).to_arrow().to_pylist() == [row]
    table.delete(rows.select(["id"]))
    assert table.scan().count() == 0


@pytest.mark.parametrize(
    ("unit", "folders"),
    [
        ("year", ["1969", "2026"]),
        ("month", ["1969-12", "2026-03"]),
        ("day", ["1969-12-31", "2026-03-31"]),
        ("hour", ["1969-12-31-23", "2026-03-31-23"]),
    ],
)
def test_a_table_may_be_partitioned_by_part_of_a_time(tmp_path, unit, folders):
    times = [datetime(1969, 12, 31, 23, 59, 59, 999999, tzinfo=UTC), datetime(2026, 3, 31, 23, 59, tzinfo=UTC), None]
    rows = pa.table({"id": [1, 2, 3], "at": times})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", partition_by=f"{unit}(at)")
    table.upsert(rows)
    assert [each.partition for each in table.file_slices()] == [
        f"at_{unit}={name}" for name in [*folders, "__HIVE_DEFAULT_PARTITION__"]
    ]
    assert lw.Table.open(table.location).contract == table.contract
    assert canonical(table.scan().to_arrow()) == canonical(rows)

    Path(table.location, table.file_slices()[0].base.path).unlink()
    assert state(table, ["id"], where='"at" >= \'2026-03-31 23:59\' OR "at" IS NULL') == [(2,), (3,)]


@pytest.fixture
def table(tmp_path, type):
    table = create_orders(tmp_path, type)
    table.upsert(batch(order("a", 5), order("b", 5), order("c", 5, region="us"), order("d", 5, region="us")))
    table.upsert(batch(order("a", 6), order("b", 6, deleted=True)))
    return table


@both_types
def test_an_overwrite_replaces_its_partitions_and_doubles_no_key(table):
    before, rows = table.history()[-1], state(table)
    commit = table.insert_overwrite(batch(order("b", 1), order("c", 1), order("e", 2), order("e", 1)))
    assert commit.action == "replacecommit"
    assert state(table, ["id", "seq", "region"]) == [("b", 1, "eu"), ("c", 1, "eu"), ("d", 5, "us"), ("e", 2, "eu")]
    assert state(table, as_of=before.requested) == rows

    table.upsert(batch(order("c", 2, region="us")))
    assert state(table, where="id = 'c'") == [("c", 2)]


@both_types
def test_the_whole_table_can_be_overwritten_and_cleaning_takes_the_replaced_files(table):
    table.insert_overwrite(batch(order("z", 1, region="mars")), whole_table=True)
    table.upsert(batch(order("b", 1)))
    assert state(table) == [("z", 1)]
    table.maintenance.clean(retain_commits=1)
    assert [path.partition("/")[0] for path in files_in(table) if re.search(r"^region.*(\.log\.|\.parquet)", path)] == [
        "region=mars"
    ]


@both_types
def test_deleting_partitions_drops_their_rows_and_nothing_else(table):
    table.delete_partitions(["region=eu", "region=mars"])
    assert state(table) == [("c", 5), ("d", 5)]
    for paths in ([""], ["eu"], ["region=us/.."]):
        with pytest.raises(lw.ConfigError, match="not a partition path"):
            table.delete_partitions(paths)


@both_types
def test_a_killed_overwrite_is_invisible_and_is_rolled_back(table):
    rows = state(table)
    run_and_kill_before_commit(table, "table.insert_overwrite(batch(order('c', 9)))")
    assert len(table.maintenance.clean().rolled_back) == 1
    assert state(table) == rows


@pytest.mark.parametrize("type", ["merge_on_read"])
def test_a_compaction_does_not_bring_back_a_partition_that_was_deleted_meanwhile(table):
    def delete_and_clean():
        table.delete_partitions(["region=eu"])
        table.maintenance.clean(retain_commits=1)

    lw.Table.open(Intercepted(table.location, once(is_data_file, delete_and_clean))).maintenance.compact()
    assert state(table) == [("c", 5), ("d", 5)]


@both_types
def test_an_overwrites_deletes_compete_with_rows_that_stay_and_with_tombstones(table):
    table.insert_overwrite(
        batch(order("c", 4, deleted=True), order("d", 5, deleted=True), order("b", 2, deleted=True), order("e", 1))
    )
    table.upsert(batch(order("b", 5)))
    assert state(table) == [("c", 5), ("e", 1)]


@both_types
def test_a_partial_overwrite_replaces_the_null_partition_only_if_a_merged_row_falls_there(tmp_path, type):
    table = create_orders(tmp_path, type, merge="partial")
    table.upsert(batch(order("kept", 1, region=None)))
    table.insert_overwrite(batch(order("a", 1), order("a", 2, region=None)))
    assert state(table, ["id", "region"]) == [("a", "eu"), ("kept", None)]
    table.insert_overwrite(batch(order("b", 1, region=None)))
    assert state(table, ["id", "region"]) == [("a", "eu"), ("b", None)]


def test_the_null_partitions_name_as_a_value_has_a_partition_of_its_own(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1, region=None)))
    table.insert_overwrite(batch(order("b", 1, region="__HIVE_DEFAULT_PARTITION__")))
    assert state(table) == [("a", 1), ("b", 1)]


@pytest.mark.parametrize("merge", ["event_time", "commit_time"])
@pytest.mark.parametrize("layout", [{"key_scope": "partition"}, {"buckets": 2, "memory_budget": 1024}], ids=str)
def test_a_delete_that_lost_its_partition_value_is_refused_and_a_retry_is_not(tmp_path, merge, layout):
    table = create_orders(tmp_path, merge=merge, **layout)
    table.upsert(batch(order("a", 1), order("b", 1), order("b", 1, region=None)))
    with pytest.raises(lw.DataError, match="A delete has a null partition value") as refusal:
        table.upsert(batch(order("a", 2, region=None, deleted=True), *(order(f"k{n}", 1) for n in range(20))))
    assert refusal.value.values == "key 'a' in 'region=eu'"
    for _ in range(2):
        table.delete(batch(order("b", 2, region=None), order("unknown", 2, region=None)))
        table.maintenance.compact()
    table.upsert(batch(order("b", 3, region=None)))
    assert state(table) == [("a", 1), ("b", 1), ("b", 3)]


@pytest.mark.parametrize("type", ["copy_on_write"])
def test_deleting_a_partition_that_is_not_there_says_so(table, caplog):
    table.delete_partitions(["region=eu", "region=US"])
    assert caplog.messages == [f"{table.location} has no partition 'region=US' to delete."]


def test_a_date_too_far_off_for_a_folder_is_refused(tmp_path):
    rows = pa.table({"id": [1], "on": pa.array([2**31 - 1], pa.date32())})
    with pytest.raises(lw.DataError, match="'on' holds a date too far"):
        lw.Table.create(tmp_path / "t", rows.schema, key="id", partition_by="day(on)").upsert(rows)
