"""A column that a write's input does not have keeps its stored value."""

import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakewright as lw
from lakewright.schema.absent import absent_paths, with_absent
from tests.support.model import RULES
from tests.support.tables import TABLE_TYPES, canonical, state

PLACE = pa.struct({"city": pa.string(), "geo": pa.struct({"x": pa.int64(), "y": pa.int64()})})
BASE = {"id": pa.int64(), "seq": pa.int64(), "region": pa.string(), "n": pa.int64(), "gone": pa.bool_()}
SCHEMA = pa.schema(BASE | {"email": pa.string(), "place": PLACE})
SHAPES = [
    SCHEMA,
    pa.schema(BASE),
    pa.schema(BASE | {"place": pa.struct({"city": pa.string()})}),
    pa.schema(BASE | {"email": pa.string(), "place": pa.struct({"geo": pa.struct({"y": pa.int64()})})}),
]
OSLO = {"city": "Oslo", "geo": {"x": 1, "y": 2}}


def create(folder, **settings):
    roles = {"key": "id", "ordering": "seq", "partition_by": "region", "delete_marker": "gone"}
    return lw.Table.create(folder, SCHEMA, **(roles | settings))


def rows(schema, *given):
    return pa.Table.from_pylist([{"id": 1, "region": "eu", "n": 1} | each for each in given], schema)


@pytest.mark.parametrize("type", TABLE_TYPES)
@pytest.mark.parametrize("rule", RULES)
def test_a_row_keeps_what_its_update_does_not_carry_even_as_it_moves(tmp_path, type, rule):
    table = create(tmp_path, type=type, **RULES[rule] | ({"strategies": {}} if rule == "partial" else {}))
    table.upsert(rows(SCHEMA, {"seq": 1, "email": "a@x", "place": OSLO}))
    update = {"seq": 2, "n": 2, "region": "us", "place": {"city": "Bergen"}}
    table.upsert(rows(SHAPES[2], update, update | {"id": 2}))

    first = (1, "eu", "a@x", OSLO) if rule == "first_wins" else (1, "us", "a@x", OSLO | {"city": "Bergen"})
    assert state(table, ["id", "region", "email", "place"]) == [first, (2, "us", None, {"city": "Bergen", "geo": None})]


def test_null_a_delete_and_an_overwrite_still_erase(tmp_path):
    table = create(tmp_path)
    table.upsert(rows(SCHEMA, *({"id": id, "seq": 1, "email": "a@x", "place": OSLO} for id in (1, 2, 3))))
    table.upsert(rows(SHAPES[3], {"seq": 2, "email": None, "place": None}))
    table.upsert(rows(SHAPES[1], {"id": 2, "seq": 2, "gone": True}, {"id": 2, "seq": 3}))
    table.insert_overwrite(rows(SHAPES[1], {"id": 3, "seq": 2, "region": "us"}))
    assert state(table, ["id", "email", "place"]) == [(1, None, None), (2, None, None), (3, None, None)]


def test_a_rule_of_ones_own_does_not_count_an_absent_value_twice(tmp_path):
    class Sums(lw.MergeRule):
        def merge(self, older, newer):
            return newer.set_column(newer.schema.get_field_index("n"), "n", pc.add(older["n"], newer["n"]))

    table = create(tmp_path, merge=Sums())
    table.upsert(rows(SCHEMA, {"seq": 1, "n": 5}))
    table.upsert(rows(SCHEMA, {"seq": 2}).drop_columns("n"))
    assert state(table, ["seq", "n"]) == [(2, 5)]


@pytest.mark.parametrize("layout", [{}, {"type": "merge_on_read", "buckets": 1, "concurrency": "non_blocking"}])
def test_a_column_that_is_added_during_a_write_is_absent_from_it(tmp_path, layout):
    table = create(tmp_path, **layout)
    with table.open_write("upsert", SCHEMA) as write:
        write.append([rows(SCHEMA, {"seq": 2})])
        table.upsert(rows(SCHEMA, {"seq": 1}).append_column("fax", [["55"]]))
        write.commit()
    assert state(table, ["seq", "fax"]) == [(2, "55")]


def test_a_write_that_spans_a_restore_brings_back_no_column_that_it_lacks(tmp_path):
    table = create(tmp_path)
    first = table.upsert(rows(SCHEMA, {"seq": 1}))
    table.upsert(rows(SCHEMA, {"seq": 2}).append_column("fax", [["55"]]))
    with table.open_write("upsert", SCHEMA) as write:
        write.append([rows(SCHEMA, {"seq": 3})])
        table.maintenance.restore(first.requested)
        write.commit()
    assert (table.schema, state(table)) == (SCHEMA, [(1, 3)])


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["event_time", "commit_time", "partial", "first_wins", "custom"])
@pytest.mark.parametrize("budget", [None, 4096])
def test_the_cuts_between_batches_never_change_the_result(tmp_path, rule, budget):
    rng, inputs = random.Random(rule), []
    for number in range(10):
        values = [
            {
                "id": id,
                "seq": number + (0 if rule in ("partial", "custom") else rng.randrange(-3, 3)),
                "region": rng.choice(["eu", "us"]),
                "n": number,
                "gone": rng.random() < 0.1,
                "email": rng.choice([None, f"{number}@x"]),
                "place": rng.choice([None, *[{"city": str(number), "geo": {"x": number, "y": -number}}] * 3]),
            }
            for id in rng.sample(range(40), 20)
        ]
        inputs.append(rows(rng.choice(SHAPES), *values))
    apart, together = (create(tmp_path / name, memory_budget=budget, **RULES[rule]) for name in ("apart", "together"))
    for each in inputs:
        apart.upsert(each)
    together.upsert(inputs[0])
    with together.open_write("upsert", SCHEMA) as write:
        for each in inputs[1:]:
            paths = absent_paths(SCHEMA, each.schema, together.contract)
            write.append([with_absent(paths, each) if paths else each])
        write.commit()
    assert canonical(together.scan().to_arrow()) == canonical(apart.scan().to_arrow())
