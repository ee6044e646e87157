"""An overwrite deletes the keys that it leaves out, and spares the rows of any partition value that it lacks."""

import pytest

from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state

NULL = "region=__HIVE_DEFAULT_PARTITION__"


def regions(table):
    return dict(state(table, ["id", "region"]))


@pytest.fixture(params=TABLE_TYPES)
def table(tmp_path, request):
    table = create_orders(tmp_path, request.param)
    table.upsert(batch(order("empty", 5, region=""), order("null", 5, region=None), order("eu", 5)))
    table.upsert(batch(order("empty", 6, region=""), order("null", 6, region=None)))
    return table


def test_overwriting_the_partition_of_empty_text_spares_the_nulls(table):
    table.insert_overwrite(batch(order("new", 1, region="")))
    assert regions(table) == {"new": "", "null": None, "eu": "eu"}
    assert ("null", 6) in state(table)


def test_overwriting_the_null_partition_spares_empty_text(table):
    table.insert_overwrite(batch(order("new", 1, region=None)))
    assert regions(table) == {"new": None, "empty": "", "eu": "eu"}


def test_a_key_of_the_spared_value_still_moves(table):
    table.insert_overwrite(batch(order("null", 1, region="")))
    assert (regions(table), state(table)) == ({"null": "", "eu": "eu"}, [("eu", 5), ("null", 1)])


@pytest.mark.parametrize(("names", "left"), [(["region="], {"null"}), ([NULL], {"empty"}), (["region=", NULL], set())])
def test_deleting_one_of_the_two_spares_the_other(table, names, left):
    table.delete_partitions(names)
    assert regions(table).keys() == {"eu", *left}


def test_a_partial_row_that_another_places_replaces_no_null(tmp_path):
    table = create_orders(tmp_path, merge="partial")
    table.upsert(batch(order("empty", 1, region=""), order("null", 1, region=None)))
    table.insert_overwrite(batch(order("a", 1, region=""), order("a", 2, region=None)))
    assert regions(table) == {"a": "", "null": None}


@pytest.mark.parametrize("settings", [{}, {"key_scope": "partition", "memory_budget": 1024}], ids=str)
@pytest.mark.parametrize("whole_table", [False, True])
def test_a_late_row_does_not_bring_back_a_key_that_an_overwrite_left_out(tmp_path, settings, whole_table):
    table = create_orders(tmp_path, **settings)
    table.upsert(batch(order("gone", 5), order("back", 5), order("kept", 5)))
    table.insert_overwrite(batch(order("kept", 1)), whole_table=whole_table)

    table.upsert(batch(order("gone", 4), order("back", 5), order("kept", 2)))
    assert state(table) == [("back", 5), ("kept", 2)]


def test_rows_that_were_only_dropped_can_be_loaded_again_from_the_start(table):
    table.delete_partitions(["region=eu"])
    table.insert_overwrite(batch(), whole_table=True)
    table.upsert(batch(order("eu", 1), order("null", 1)))
    assert state(table) == [("eu", 1), ("null", 1)]
