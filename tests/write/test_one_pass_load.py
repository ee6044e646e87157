"""A load that outgrows memory writes its base files as it reads, and settles repeated keys afterwards."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.errors import LockLostError
from lakewright.execution.spill import SpillStore
from lakewright.interop import log_visibility
from tests.support.faults import Intercepted, is_data_file, once
from tests.support.tables import (
    ORDERS,
    TABLE_TYPES,
    batch,
    canonical,
    create_orders,
    files_in,
    order,
    state,
    typed_rows,
)

COUNT = 6000
SMALL = {"memory_budget": 2**17, "max_file_size": 2**16}


def rows(count=COUNT, regions=3, in_order=False):
    noise, numbers = np.random.default_rng(1), np.arange(count)
    places = numbers * regions // count if in_order else numbers % regions
    columns = [[f"k{n}" for n in numbers], numbers, [noise.bytes(8).hex() for _ in numbers], [f"r{n}" for n in places]]
    return pa.table([*columns, [False] * count], ORDERS)


def created_files(table, write):
    """The paths of the base files that a write creates, whether or not it commits them."""
    paths = []
    storage = Intercepted(table.location, lambda method, path: is_data_file(method, path) and paths.append(path))
    write(lw.Table.open(storage, **SMALL))
    return paths


def assert_has_only_committed_files(table):
    stored = {str(path.relative_to(table.location)) for path in Path(table.location).glob("region=*/*.parquet")}
    assert stored == {each.base.path for each in table.file_slices(all_versions=True)}


@pytest.fixture
def spilled(monkeypatch):
    tables, spill = [], SpillStore._spill
    monkeypatch.setattr(SpillStore, "_spill", lambda store, rows: tables.append(rows) or spill(store, rows))
    return tables


@pytest.mark.parametrize("type", TABLE_TYPES)
@pytest.mark.parametrize(("regions", "in_order"), [(1, False), (3, False), (60, True)])
def test_few_rows_of_a_plain_load_are_spilled(tmp_path, spilled, type, regions, in_order):
    table, given = create_orders(tmp_path, type, memory_budget=2**17), rows(COUNT, regions, in_order)
    table = lw.Table.open(table.location, memory_budget=2**17, max_file_size=2**14 if regions < 9 else None)

    assert table.bulk_insert(given).summary.rows_inserted == COUNT

    assert canonical(table.scan().to_arrow()) == canonical(given)
    assert_has_only_committed_files(table)
    assert sum(len(each) for each in spilled if "status" in each.column_names) < COUNT / 3
    assert regions < 9 or len(table.file_slices()) == regions


def test_rows_that_go_to_many_partitions_at_a_time_get_one_file_for_each(tmp_path):
    table = create_orders(tmp_path)
    assert len(created_files(table, lambda handle: handle.bulk_insert(rows(regions=40)))) == 40


@pytest.mark.parametrize("type", TABLE_TYPES)
@pytest.mark.parametrize("verb", ["bulk_insert", "upsert", "insert_overwrite"])
def test_keys_that_repeat_far_apart_are_settled(tmp_path, type, verb):
    table, given = create_orders(tmp_path, type), rows()
    later = batch(
        order("k0", 7, "moved", "r9"), order("k3", 0, "late", "r0"), order("k6", 9, region="r0", deleted=True)
    )

    written = created_files(table, lambda handle: getattr(handle, verb)(pa.concat_tables([given, later])))

    expected = pa.concat_tables([later[:1], given[1:6], given[7:]])
    assert canonical(table.scan().to_arrow()) == canonical(expected)
    assert_has_only_committed_files(table)
    assert len(written) > len(table.file_slices())


def test_only_the_files_with_a_repeated_key_are_written_again(tmp_path):
    table, given = create_orders(tmp_path), pa.concat_tables([rows(3 * COUNT), batch(order("k0", 5, region="r0"))])
    written = created_files(table, lambda handle: handle.bulk_insert(given))
    assert 0 < len(written) - len(table.file_slices()) < len(written) / 2


def test_a_load_is_not_redone_for_the_sake_of_an_open_group_that_needs_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(log_visibility, "LARGE_FILE_BYTES", 0)
    table, given = create_orders(tmp_path), pa.concat_tables([rows(3 * COUNT), batch(order("k0", 5, region="r0"))])
    table.upsert(batch(order("stored", 1, region="r0")))
    written = created_files(table, lambda handle: handle.bulk_insert(given))
    assert len({path.rpartition("_")[2] for path in written}) == 1


def test_a_load_merges_with_stored_rows_and_tombstones(tmp_path):
    table = create_orders(tmp_path, **SMALL)
    table.upsert(batch(order("k1", 99), order("k5000", 1), order("k5001", 10**6, deleted=True)))

    summary = table.bulk_insert(rows()).summary

    assert (summary.rows_inserted, summary.rows_updated, summary.rows_ignored) == (COUNT - 3, 1, 2)
    assert state(table, where="id in ('k1', 'k5000', 'k5001')") == [("k1", 99), ("k5000", 5000)]


def test_every_type_comes_back_from_a_file_as_it_went_in(tmp_path):
    given = typed_rows([*range(300), 0], 1)
    small, large = (
        lw.Table.create(tmp_path / str(budget), given.schema, key="id", ordering="seq", memory_budget=budget)
        for budget in (2**18, None)
    )
    for table in (small, large):
        table.bulk_insert(given)
    assert canonical(small.scan().to_arrow()) == canonical(large.scan().to_arrow())


@pytest.mark.parametrize("fault", ["a null key", "a failing reader", "Ctrl-C"])
def test_bad_input_late_in_a_load_leaves_nothing(tmp_path, fault):
    def batches():
        yield from rows().to_batches(500)
        assert list(Path(table.location).glob("region=*/*.parquet"))
        if fault != "a null key":
            raise KeyboardInterrupt if fault == "Ctrl-C" else OSError
        yield from batch(order(None, 1)).to_batches()

    table = create_orders(tmp_path, **SMALL)
    before = files_in(table)
    with pytest.raises((lw.DataError, OSError, KeyboardInterrupt)):
        table.bulk_insert(pa.RecordBatchReader.from_batches(ORDERS, batches()))
    assert files_in(table) == before
    assert [path.name for path in Path(table.location).iterdir()] == [".hoodie"]


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_load_that_another_write_overtakes_is_redone_without_its_input(tmp_path, type):
    table = create_orders(tmp_path, type)
    overtake = once(is_data_file, lambda: table.upsert(batch(order("k7", 10**6, region="r1"))))

    lw.Table.open(Intercepted(table.location, overtake), **SMALL).bulk_insert(rows().to_reader(500))

    assert (table.scan().count(), state(table, where="id = 'k7'")) == (COUNT, [("k7", 10**6)])
    assert_has_only_committed_files(table)


def test_a_load_that_is_left_without_a_commit_leaves_nothing(tmp_path):
    table = create_orders(tmp_path, **SMALL)
    before = files_in(table)
    with table.open_write("upsert", ORDERS) as write:
        write.append(pa.table(each) for each in rows().to_batches(500))
        assert list(Path(table.location).glob("region=*/*.parquet"))
    assert files_in(table) == before
    assert [path.name for path in Path(table.location).iterdir()] == [".hoodie"]


@pytest.mark.parametrize("read_first", [COUNT // 2, COUNT])
def test_a_load_whose_files_a_restore_removes_says_so_and_leaves_nothing(tmp_path, read_first):
    def batches():
        yield from rows()[:read_first].to_batches(500)
        assert len(list(Path(table.location).glob("region=*/*.parquet"))) > 2
        lw.Table.open(table.location).maintenance.restore(first.requested)
        yield from rows()[read_first:].to_batches(500)

    table = create_orders(tmp_path, **SMALL)
    first = table.upsert(batch(order("a", 1, region="r0")))
    table.maintenance.savepoint(first.requested)
    table.upsert(batch(order("b", 1, region="r1")))

    with pytest.raises(lw.StorageError, match="A restore or a rollback removes the files"):
        table.bulk_insert(pa.RecordBatchReader.from_batches(ORDERS, batches()))

    assert state(table) == [("a", 1)]
    assert_has_only_committed_files(table)


def test_a_load_that_loses_the_lock_as_it_begins_goes_on(tmp_path):
    def lose():
        raise LockLostError("The lock expired.")

    table = create_orders(tmp_path)
    storage = Intercepted(table.location, once(lambda method, path: path.endswith(".requested"), lose))
    assert lw.Table.open(storage, **SMALL).bulk_insert(rows()).summary.rows_inserted == COUNT
    assert_has_only_committed_files(table)
