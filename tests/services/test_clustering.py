from itertools import pairwise, product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from lakewright.services.sorting import hilbert_order, z_order
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import (
    STORED_TYPES,
    TABLE_TYPES,
    batch,
    canonical,
    create_orders,
    files_in,
    order,
    state,
    typed_rows,
)

POINTS = pa.schema({"id": pa.int64(), "x": pa.int64(), "y": pa.string(), "noise": pa.binary()})


def points(count, start=0):
    random = np.random.default_rng(start)
    x, y = random.integers(0, 1000, (2, count))
    noise = [random.bytes(40) for _ in range(count)]
    return pa.table([np.arange(start, start + count), x, [f"{n:03}" for n in y], noise], schema=POINTS)


def fragmented(folder, type="merge_on_read", **settings):
    table = create_orders(folder, type, small_file_limit=0, **settings)
    for ids in ("ab", "cd"):
        table.upsert(batch(*(order(id, 1) for id in ids)))
    return table


def base_files(table):
    return [pq.read_table(f"{table.location}/{each.base.path}") for each in table.file_slices()]


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_small_files_are_joined_once_and_no_row_looks_changed(tmp_path, type):
    table = fragmented(tmp_path, type)
    last = table.upsert(batch(order("a", 2), order("d", 2, deleted=True)), checkpoint=lw.CheckpointMove("s", None, "1"))
    table.upsert(batch(order("e", 1, region="us")))
    stamps = ("id", "seq", "_hoodie_commit_time", "_hoodie_commit_seqno")
    rows, files = state(table, stamps), files_in(table)
    assert table.maintenance.cluster(dry_run=True).slices == 2
    assert files_in(table) == files

    report = table.maintenance.cluster()

    assert (report.slices, report.files_written, report.instant.action) == (2, 1, "replacecommit")
    assert (state(table, stamps), table.checkpoints()) == (rows, {"s": "1"})
    assert table.changes(since=last.completed).to_arrow()["id"].to_pylist() == ["e"]
    assert table.maintenance.cluster().instant is None
    table.upsert(batch(order("d", 1), order("b", 3)))
    assert state(table) == [("a", 2), ("b", 3), ("c", 1), ("e", 1)]


def test_files_are_sized_by_their_measured_bytes_from_the_first_commit_and_large_ones_are_split(tmp_path):
    table = lw.Table.create(tmp_path, POINTS, key="id", max_file_size="400KB")
    table.bulk_insert(points(20_000))
    sizes = sorted(each.size for each in table.file_slices())
    assert 340_000 < sizes[1] <= sizes[-1] <= 400_000
    assert table.maintenance.cluster().slices == 0

    table = lw.Table.open(tmp_path, max_file_size="100KB")
    table.maintenance.cluster()
    assert max(each.size for each in table.file_slices()) <= 105_000
    assert (table.scan().count(), table.maintenance.cluster().slices) == (20_000, 0)


@pytest.mark.parametrize("columns", [["x"], ["y", "x"]])
def test_rows_larger_than_memory_are_sorted_across_files(tmp_path, columns):
    table = lw.Table.create(tmp_path, POINTS, key="id", max_file_size="200KB", memory_budget="400KB")
    rows = points(10_000)
    common = pa.table({**points(5000, 10_000).to_pydict(), "x": [7] * 5000, "y": [None] * 5000}, schema=POINTS)
    table.bulk_insert(pa.concat_tables([rows, common]))

    assert table.maintenance.cluster(sort_by=columns).files_written > 3

    stored = pa.concat_tables(base_files(table)).select(columns)
    assert stored == stored.sort_by([(name, "ascending") for name in columns])
    assert table.scan().to_arrow().sort_by("id") == pa.concat_tables([rows, common])
    assert table.maintenance.cluster(sort_by=columns).slices == 0
    assert table.maintenance.cluster(sort_by="id", dry_run=True).slices == len(table.file_slices())


@pytest.mark.slow
@pytest.mark.parametrize("curve", ["z", "hilbert"])
def test_a_curve_lets_a_filter_on_either_column_skip_files(tmp_path, curve):
    table = lw.Table.create(tmp_path, POINTS, key="id", max_file_size="100KB", sort_by=["x", "y"], sort_order=curve)
    table.bulk_insert(points(20_000))
    assert lw.Table.open(tmp_path).maintenance.auto()[0].report.sorted_by == f"{curve}(x,y)"
    files = [rows.to_pydict() for rows in base_files(table)]
    for column, value in (("x", 130), ("y", "130")):
        assert 0 < sum(min(rows[column]) <= value <= max(rows[column]) for rows in files) <= 0.6 * len(files)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_both_curves_visit_every_cell_once_and_hilberts_never_jumps(dimensions):
    cells = np.array(list(product(range(8), repeat=dimensions)))
    for curve in (z_order, hilbert_order):
        assert sorted(positions := curve(list(cells.T), 3)) == list(range(len(cells)))
    assert {abs(one - other).sum() for one, other in pairwise(cells[np.argsort(positions)])} == {1}


@pytest.mark.parametrize("curve", ["linear", "hilbert"])
def test_any_plain_type_can_be_sorted_by(tmp_path, curve):
    table = lw.Table.create(tmp_path, STORED_TYPES, key="id")
    table.upsert(rows := typed_rows(range(9), 1))
    table.maintenance.cluster(["flag", "f64", "text", "blob", "huge", "day", "at"], order=curve)
    assert canonical(table.scan().to_arrow()) == canonical(rows, STORED_TYPES)


def test_a_widened_column_is_clustered_exactly(tmp_path):
    table = lw.Table.create(tmp_path, pa.schema({"id": pa.int64(), "qty": pa.int32()}), key="id", small_file_limit=0)
    table.upsert(pa.table({"id": [1], "qty": pa.array([7], pa.int32())}))
    table.upsert(pa.table({"id": [2], "qty": [5_000_000_000]}))
    table.maintenance.cluster("qty")
    assert state(table, ("id", "qty")) == [(1, 7), (2, 5_000_000_000)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"sort_by": ["nope"]}, "'nope' is not a column. Choose from: id"), ({"order": "spiral"}, "'linear', 'z' or")],
)
def test_a_sort_that_cannot_be_is_refused_with_nothing_touched(tmp_path, arguments, message):
    files = files_in(table := fragmented(tmp_path))
    with pytest.raises(lw.ConfigError, match=message):
        table.maintenance.cluster(**arguments)
    assert files_in(table) == files
    with pytest.raises(lw.ConfigError, match="sort_by: 'nope'"):
        create_orders(tmp_path / "other", sort_by="nope")


def test_a_bucketed_table_keeps_its_file_groups(tmp_path):
    files = files_in(table := fragmented(tmp_path, buckets=4))
    assert "buckets" in table.maintenance.cluster(sort_by=["seq"]).skipped
    assert files_in(table) == files


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_clustering_gives_way_to_a_write_of_its_files_but_not_of_others(tmp_path, type):
    table = fragmented(tmp_path, type)
    report = table.maintenance.cluster(before_commit=lambda: table.upsert(batch(order("a", 2))))
    assert (report.slices, report.gave_way) == (0, 2)
    assert {each.state for each in table.history()} == {"completed"}
    assert table.maintenance.doctor().findings == ()

    assert table.maintenance.cluster(before_commit=lambda: table.upsert(batch(order("e", 1)))).slices == 2
    assert state(table) == [("a", 2), ("b", 1), ("c", 1), ("d", 1), ("e", 1)]


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_write_that_a_clustering_overtakes_lands_in_the_new_file(tmp_path, type):
    table = fragmented(tmp_path, type)
    lw.Table.open(Intercepted(table.location, once(is_data_file, table.maintenance.cluster))).upsert(
        batch(order("a", 2))
    )
    assert (len(table.file_slices()), state(table)) == (1, [("a", 2), ("b", 1), ("c", 1), ("d", 1)])


def test_a_killed_clustering_stops_no_writer_and_is_rolled_back(tmp_path):
    table = fragmented(tmp_path)
    run_and_kill_before_commit(table, "table.maintenance.cluster()")
    table.upsert(batch(order("a", 2)))
    assert table.maintenance.cluster().slices == 2
    assert state(table) == [("a", 2), ("b", 1), ("c", 1), ("d", 1)]
    assert table.maintenance.doctor().findings == ()


def test_a_file_stays_sorted_through_a_compaction_unless_its_order_changed(tmp_path):
    table = create_orders(tmp_path, sort_by="status")
    table.upsert(batch(order("a", 1, "3"), order("b", 1, "1"), order("c", 1, "2")))
    table.maintenance.cluster()
    for status, unsorted in (("1", 0), ("9", 1)):
        table.upsert(batch(order("b", 2, status)))
        table.maintenance.compact()
        assert table.maintenance.cluster().slices == unsorted


def test_rows_that_suddenly_compress_worse_do_not_burst_a_file(tmp_path):
    table = lw.Table.create(tmp_path, POINTS, key="id", max_file_size="200KB")
    blank = points(500).set_column(3, "noise", pa.repeat(bytes(2000), 500))
    table.upsert(pa.concat_tables([blank, points(15_000, 500)]))
    assert max(each.size for each in table.file_slices()) < 300_000


def test_all_versions_has_the_current_rows_while_a_savepoint_keeps_a_replaced_group(tmp_path):
    table = create_orders(tmp_path, "copy_on_write")
    table.upsert(batch(order("a", 1)))
    table.maintenance.savepoint()
    table.upsert(batch(order("a", 2), order("b", 2)))
    table.maintenance.cluster("seq")
    table.maintenance.clean(retain_commits=1)
    assert state(table, view="all_versions") == [("a", 1), ("a", 2), ("b", 2)]
