"""A partition is named by its values as they are typed, or by its folder."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.tables import state


def create(path, **columns):
    rows = pa.table({"id": range(len(next(iter(columns.values())))), **columns})
    table = lw.Table.create(path, rows.schema, key="id", partition_by=list(columns))
    table.upsert(rows)
    return table


def ids(table, *partitions):
    return [id for (id,) in state(table, ["id"], partitions=partitions or None)]


def test_a_value_is_given_as_it_is_typed(tmp_path):
    zones = ["America/New_York", "America", "a/b", "a%2Fb", "http://x/", "10:30", "k=v", "50%", "../up"]
    table = create(tmp_path, zone=zones)
    assert [ids(table, f"zone={zone}") for zone in zones] == [[number] for number in range(len(zones))]
    assert ids(table, "zone=America%2FNew_York") == ids(table, "/zone=America/New_York/") == [0]

    for _ in range(2):
        table.delete_partitions(["zone=America/New_York", "zone=a%2Fb"])
        assert ids(table) == [1, 2, 4, 5, 6, 7, 8]


def test_each_of_several_values_may_hold_a_slash(tmp_path):
    table = create(tmp_path, zone=["a/b", "a/b", "a"], shelf=["1/2", "3", "3"])
    assert (ids(table, "zone=a/b"), ids(table, "zone=a/b/shelf=1/2"), ids(table, "zone=a")) == ([0, 1], [0], [2])


@pytest.mark.parametrize(
    ("values", "typed"),
    [
        ([datetime(2026, 3, 1, 10, tzinfo=UTC), None], "2026-03-01 10:00:00"),
        ([datetime(2026, 3, 1, 10, tzinfo=UTC), None], "2026-03-01T11:00+01:00"),
        ([date(2026, 3, 1), None], "2026-03-01"),
        ([Decimal("1.50"), None], "1.5"),
        ([2.0, None], "2"),
        ([True, None], "True"),
    ],
)
def test_any_spelling_of_a_number_or_a_time_finds_its_partition(tmp_path, values, typed):
    table = create(tmp_path, p=values)
    assert (ids(table, f"p={typed}"), ids(table, "p=__HIVE_DEFAULT_PARTITION__")) == ([0], [1])


def test_empty_text_names_its_own_rows_and_the_folder_all_that_it_holds(tmp_path):
    table = create(tmp_path, p=["", None, "x"])
    assert (ids(table, "p="), ids(table, "p=", "p=x")) == ([0], [0, 2])
    assert ids(table, "p=__HIVE_DEFAULT_PARTITION__") == [0, 1]
