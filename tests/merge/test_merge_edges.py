"""Merging at its edges: replays under a user's rule, odd values under a strategy, and a reader beside a writer."""

import math
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakewright as lw
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state


class Joins(lw.MergeRule):
    def merge(self, older, newer):
        return newer.set_column(2, "status", pc.binary_join_element_wise(older["status"], newer["status"], ""))


@pytest.mark.parametrize("batches", [[[0], [1], [2]], [[0], [1, 2]], [[0], [2], [1]]], ids=str)
def test_a_users_rule_never_sees_a_row_from_before_a_delete(tmp_path, batches):
    table = create_orders(tmp_path, merge=Joins())
    story = batch(order("k", 10, "a"), order("k", 13, deleted=True), order("k", 14, "b"))
    for rows in batches:
        table.upsert(story.take(rows))
    before = state(table, ["status"])
    table.upsert(story[:1])
    table.delete(batch(order("k", 11)))
    table.upsert(batch(order("k", 12, "z")))
    assert state(table, ["status"]) == before


def test_a_delete_never_lowers_a_tombstone(tmp_path):
    table = create_orders(tmp_path)
    table.delete(batch(order("k", 30)))
    table.insert_overwrite(batch(order("k", 1)))
    table.delete(batch(order("k", 5)))
    table.upsert(batch(order("k", 20)))
    assert state(table) == []


def test_mistakes_with_a_rule_are_named(tmp_path):
    class Broken(lw.MergeRule):
        def merge(self, older, newer):
            return {}["bid"]

    with pytest.raises(lw.ConfigError, match=r"Broken\(\), not its class"):
        create_orders(tmp_path, merge=Broken)
    with pytest.raises(lw.DataError, match="Broken failed: KeyError") as refusal:
        create_orders(tmp_path, merge=Broken()).upsert(batch(order("k", 1), order("k", 2)))
    assert refusal.value.values == "'bid'"


def combined(folder, strategy, values):
    rows = pa.table({"id": [1] * len(values), "x": values})
    table = lw.Table.create(folder / "t", rows.schema, key="id", merge="partial", strategies={"x": strategy})
    table.upsert(rows)
    return table.scan().to_arrow()["x"][0].as_py()


@pytest.mark.parametrize(
    ("strategy", "values", "result"),
    [
        ("max", [1.0, math.nan, 2.0], 2),
        ("min", [math.nan, 1.0], 1),
        ("union", [[1, 1]], [1]),
        ("increment", [math.inf, 1], math.inf),
    ],
)
def test_strategies_take_odd_values(tmp_path, strategy, values, result):
    assert combined(tmp_path, strategy, values) == result


@pytest.mark.parametrize("values", [pa.array([1e308] * 2), pa.array([3e38] * 2, pa.float32())])
def test_a_float_sum_that_overflows_is_refused(tmp_path, values):
    with pytest.raises(lw.DataError, match="incremented past"):
        combined(tmp_path, "increment", values)


@pytest.mark.parametrize("name", ["id", "seq", "region"])
def test_a_column_with_a_role_has_no_strategy(tmp_path, name):
    with pytest.raises(lw.ConfigError, match="cannot have a strategy"):
        create_orders(tmp_path, merge="partial", strategies={name: "max"})


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_while_batches_update_the_keys_a_reader_always_counts_them_all(tmp_path, type):
    table = create_orders(tmp_path, type)

    def write(seq):
        table.upsert(batch(*(order(f"k{n}", seq, region=f"r{(n + seq // 2) % 3}") for n in range(2000))))

    write(0)
    with ThreadPoolExecutor(1) as pool:
        writes, counts = [pool.submit(write, seq) for seq in range(1, 5)], set()
        while not counts or not writes[-1].done():
            counts.add(table.scan(columns=["id"]).to_arrow().num_rows)
    assert [each.result() for each in writes] == [None] * 4
    assert counts == {2000}


def test_a_refused_type_comes_with_the_remedy_that_works(tmp_path):
    rows = pa.table({"id": [1], "at": pa.array([1], pa.int32()), "note": ["a"]})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", ordering="at", type="merge_on_read")
    table.upsert(rows)
    with pytest.raises(lw.DataError, match="Cast it"):
        table.upsert(rows.set_column(2, "note", pa.array([1], pa.timestamp("us"))))
    table.delete(rows)
    with pytest.raises(lw.DataError, match="compact the table"):
        table.upsert(wide := pa.table({"id": [1], "at": [2**40]}))
    table.maintenance.compact()
    assert table.upsert(wide).summary.rows_inserted == 1
