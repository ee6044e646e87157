"""New keys fill a partition's open group, so small groups do not multiply."""

import os

import pytest

from tests.support.faults import Killed, dying_at, is_commit_point
from tests.support.tables import batch, create_orders, order, state


@pytest.mark.parametrize("version", [6, 9])
def test_batches_of_inserts_and_updates_keep_to_two_groups(tmp_path, version):
    table = create_orders(tmp_path, version=version)
    for n in range(12):
        table.upsert(batch(*(order(f"k{key}", n) for key in range(n + 1))))
    assert len(table.file_slices()) == 2
    assert state(table) == sorted(((f"k{key}", 11) for key in range(12)), key=repr)


def test_each_small_group_doubles_the_size_up_to_which_one_is_filled(tmp_path):
    table = create_orders(tmp_path)
    for n in range(24):
        table.upsert(batch(order(f"k{n}", 1, os.urandom(2**16).hex()), order("k0", n)))
    assert len(table.file_slices()) == 3


def test_new_keys_are_in_base_files(tmp_path):
    table = create_orders(tmp_path)
    for n in range(5):
        table.upsert(batch(*(order(f"k{key}", n) for key in range(n + 1))))
    assert state(table, ["id"], view="read_optimized") == [(f"k{key}",) for key in range(5)]


@pytest.mark.parametrize("version", [6, 9])
def test_a_late_update_of_the_open_group_is_still_logged(tmp_path, version):
    table = create_orders(tmp_path, version=version)
    table.upsert(batch(order("a", 1, os.urandom(2**12).hex())))
    table.upsert(batch(order("a", 2), order("b", 5)))

    summary = table.upsert(batch(order("b", 4), order("c", 1))).summary

    assert (len(table.file_slices()), summary.losers_kept) == (2, 1)
    assert state(table) == [("a", 2), ("b", 5), ("c", 1)]
    assert state(table, view="all_versions", where="id = 'b'") == [("b", 4), ("b", 5)]
    changes = table.changes(table.history()[-2].completed, cdc=True).to_arrow().to_pylist()
    assert [(each["op"], each["after"]["id"]) for each in changes] == [("i", "c")]


@pytest.mark.parametrize("version", [6, 9])
def test_a_write_that_stays_pending_does_not_make_each_commit_start_a_group(tmp_path, version):
    table = create_orders(tmp_path, version=version)
    table.upsert(batch(order("first", 1)))
    with pytest.raises(Killed):
        dying_at(table, is_commit_point).upsert(batch(order("first", 2)))

    for n in range(10):
        table.upsert(batch(order(f"k{n}", 1)))

    assert (len(table.file_slices()), table.scan().count()) == (2, 11)
