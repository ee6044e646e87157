"""What holds on any cluster: every task pickles, is small, and may run twice or late. None of this needs Dask."""

import os
import pickle
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest

import lakewright as lw
from lakewright.commit.task_fence import TaskFence
from lakewright.format import layout
from lakewright.format.file_names import file_id, run_token
from lakewright.interop.writers import OtherWriters
from lakewright.services import rollback
from lakewright.snapshot.timeline import Timeline
from lakewright.snapshot.timeline_view import TimelineView
from lakewright.storage import LocalStorage
from lakewright.write.runner import Scratch
from tests.execution.doubling import Doubling
from tests.execution.work import changes, create, dataset, life, rows_of, strays
from tests.support.tables import batch, files_in, order


@pytest.fixture
def cluster():
    return Doubling()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"type": "copy_on_write", "memory_budget": 40_000}, {"type": "merge_on_read", "version": 6}, {"buckets": 2}],
    ids=["in shards", "merge-on-read", "buckets"],
)
def test_tasks_that_run_twice_give_what_threads_give(tmp_path, cluster, settings):
    table = create(tmp_path / "far", cluster.executor, **settings)
    left = {}
    story = life(table, tmp_path / "far-input", lambda name: left.update({name: strays(table)}))

    assert story == life(create(tmp_path / "near", **settings), tmp_path / "near-input")
    assert all(each.base.parsed.is_task_output for each in table.file_slices())
    # The files that a clustering has replaced wait for the cleaning.
    assert [name for name, found in left.items() if found and name != "clustering"] == []
    assert table.maintenance.doctor().findings == ()


def test_no_task_and_no_result_holds_a_row(tmp_path, cluster):
    table = create(tmp_path / "table", cluster.executor, type="merge_on_read")
    rows = batch(*(order(f"k{n % 40}", n, "a-telltale-note") for n in range(60)))
    table.bulk_insert(dataset(tmp_path / "input", rows, rows))
    table.upsert(rows)
    table.maintenance.compact()
    table.insert_overwrite(rows)

    assert {status for _, _, status, *_ in rows_of(table)} == {"a-telltale-note"}
    assert len(cluster.sent) > 5
    assert not any(b"telltale" in each for each in (*cluster.sent, *cluster.received))


def test_a_task_does_not_grow_with_the_table(tmp_path, cluster):
    def largest_compaction_task():
        table.upsert(batch(order("first", 9)))
        cluster.sent.clear()
        assert table.maintenance.compact().slices == 1
        return max(map(len, cluster.sent))

    table = create(tmp_path / "table", cluster.executor, type="merge_on_read")
    table.upsert(batch(order("first", 1)))
    largest_compaction_task()  # from now on its base file is a compaction's
    young = largest_compaction_task()
    for commit in range(8):
        lw.Table.open(table.location).upsert(batch(*(order(f"{commit}/{n}", 1, region=f"{commit}-{n}") for n in "abc")))

    assert abs(largest_compaction_task() - young) < 50
    assert young < 12_000


@pytest.mark.parametrize("memory_budget", [2**26, 260_000, 40_000], ids=["one shard", "one round", "several"])
def test_scratch_follows_the_batch_and_workers_store_no_missing_key_file(tmp_path, cluster, monkeypatch, memory_budget):
    def put_all(scratch, tables, put_all=Scratch.put_all):
        staged.extend(pieces := put_all(scratch, tables))
        return pieces

    monkeypatch.setattr(Scratch, "put_all", put_all)
    monkeypatch.setattr("lakewright.index.index.has_key_file", lambda base: True)
    rows, sizes = batch(*(order(f"k{n}", 2, "wide" * 80) for n in range(300))), []
    for count in (4_000, 16_000):
        staged, location = [], tmp_path / str(count)
        create(location).upsert(batch(*(order(f"k{n}", 1, os.urandom(16).hex()) for n in range(count))))
        shutil.rmtree(location / layout.KEYS, ignore_errors=True)
        table = lw.Table.open(location, executor=cluster.executor, memory_budget=memory_budget)
        with monkeypatch.context() as patched:
            patched.setattr("lakewright.index.key_files.KeyFiles.rebuilding", lambda *_: pytest.fail("stored"))
            done = table.upsert(dataset(tmp_path / f"input-{count}", rows)).summary
        assert (done.rows_updated, done.rows_inserted) == (300, 0)
        sizes.append(sum(piece.nbytes for piece in staged))
    assert 0 < sizes[1] < 1.1 * sizes[0]


def test_a_rollback_stops_a_run_in_flight_before_it_lists_the_files(tmp_path, cluster, monkeypatch):
    table, run, stopped = create(tmp_path / "table", cluster.executor), cluster.run, []

    def list_then_run(*arguments, listed=rollback.files_written_by):
        files = listed(*arguments)
        try:
            run(cluster.sent[-1])
        except lw.ClusterError:
            stopped.append(True)
        return files

    def given_up_for_dead(content):
        cluster.run = run
        assert lw.Table.open(table.location).maintenance.rollback().rolled_back
        return run(content)

    monkeypatch.setattr(OtherWriters, "is_abandoned", lambda *_: True)
    monkeypatch.setattr(rollback, "files_written_by", list_then_run)
    cluster.run = given_up_for_dead
    table.upsert(batch(order("a", 1)))  # it tries again
    assert (stopped, strays(table), len(rows_of(table))) == ([True], [], 1)


def test_a_timeline_view_knows_other_commits_as_they_stood_when_it_was_made(tmp_path):
    """Another engine's log of version 6 has such times in its blocks alone."""
    table, views = create(tmp_path / "table", type="merge_on_read"), []
    earlier = [table.upsert(batch(order("a", seq))) for seq in (1, 2)]

    def view():
        views.append(pickle.dumps(TimelineView.of(Timeline.load(LocalStorage(tmp_path / "table"), 9), [])))

    pending, later = table.maintenance.compact(before_commit=view).instant, table.upsert(batch(order("a", 3)))
    known = pickle.loads(views[0])
    assert [known.is_committed(each.requested) for each in (*earlier, pending, later)] == [True, True, False, False]


def test_a_damaged_log_is_named_as_on_threads(tmp_path, cluster):
    table = create(tmp_path / "table", cluster.executor, type="merge_on_read")
    for seq in (1, 2):
        table.upsert(batch(order("a", seq)))
    (log,) = Path(table.location).glob("*/.*.log.*")
    log.write_bytes(bytes(log.stat().st_size))
    with pytest.raises(lw.CorruptTableError, match=f"{log.name} is damaged"):
        table.maintenance.compact()
    assert strays(table) == []


def test_a_merge_on_read_upsert_that_only_logs_and_a_small_write_stay_here(tmp_path, cluster):
    rows = batch(order("a", 1), order("b", 1))
    create(tmp_path / "table", type="merge_on_read").upsert(rows)
    table = lw.Table.open(tmp_path / "table", executor=cluster.executor)
    table.upsert(dataset(tmp_path / "input", rows))
    cluster.min_size = 2**20
    table.bulk_insert(dataset(tmp_path / "more", changes(1)))

    assert table.maintenance.compact().slices
    assert cluster.sent == []


def test_a_run_that_starts_after_the_commit_writes_nothing(tmp_path, cluster):
    table = create(tmp_path / "table", cluster.executor)
    table.bulk_insert(dataset(tmp_path / "input", changes(1)))
    before = files_in(table)
    for task in cluster.sent:
        with pytest.raises(lw.ClusterError):
            cluster.run(task)
    assert files_in(table) == before


def test_a_run_that_the_commit_overtakes_deletes_its_own_files(tmp_path, cluster, monkeypatch):
    table = create(tmp_path / "table", cluster.executor, type="merge_on_read")
    table.upsert(batch(order("a", 1)))
    table.upsert(batch(order("a", 2)))
    table.maintenance.compact()
    before, check, written = files_in(table), TaskFence.check, []

    def check_once_written(gate):
        written.extend(files_in(table).keys() - before.keys())
        if any(path.endswith(".parquet") for path in written):
            check(gate)

    monkeypatch.setattr(TaskFence, "check", check_once_written)
    with pytest.raises(lw.ClusterError):
        cluster.run(cluster.sent[-1])
    assert files_in(table) == before


@pytest.mark.parametrize("archived", [False, True])
def test_the_files_of_a_late_run_that_died_are_ignored_and_cleaned(tmp_path, cluster, archived):
    table = create(tmp_path / "table", cluster.executor)
    table.upsert(batch(order("a", 1)))
    (base,) = (each.base for each in table.file_slices())
    for seq in range(3):
        table.upsert(batch(order("b", seq, region="us")))
    if archived:
        table.maintenance.archive(keep_commits=1)
        assert base.instant not in [each.requested for each in table.history()]
    expected, folder = rows_of(table), Path(table.location, base.partition)
    twin = replace(base.parsed, token=run_token(0, 2**30 - 1))
    extra = replace(twin, file_id=file_id(uuid4(), 1))
    (folder / str(twin)).write_bytes(b"cut short")
    shutil.copy(folder / base.name, folder / str(extra))

    table = lw.Table.open(table.location)
    assert rows_of(table) == expected
    assert table.maintenance.clean().orphans == 2
    assert (strays(table), rows_of(table)) == ([], expected)


def test_a_bad_row_is_named_as_on_threads_and_nothing_is_left(tmp_path, cluster):
    files = dataset(tmp_path / "input", changes(1), batch(order("a", 1), order(None, 1)), batch(order(None, 1)))
    table = create(tmp_path / "table", cluster.executor)
    with pytest.raises(lw.DataError, match=r"Key column 'id' is null in row 202 \(counted from 1\)"):
        table.bulk_insert(files)
    assert (table.history(), strays(table)) == ([], [])


def test_a_dataset_keeps_its_folders_columns_and_its_filter(tmp_path, cluster):
    rows = batch(order("a", 1), order("b", 2, region="us"), order("c", 3, region="us"))
    ds.write_dataset(rows, tmp_path / "input", format="parquet", partitioning=["region"], partitioning_flavor="hive")
    files, table = ds.dataset(tmp_path / "input", partitioning="hive"), create(tmp_path / "table", cluster.executor)
    table.bulk_insert(files)
    assert [(row[0], row[3]) for row in rows_of(table)] == [("a", "eu"), ("b", "us"), ("c", "us")]
    table.insert_overwrite(files.filter(pc.field("seq") > 2), whole_table=True)
    assert [row[0] for row in rows_of(table)] == ["c"]


def test_a_large_parquet_file_is_shared_out_by_row_groups(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr("lakewright.write.arrow_input._LARGEST_SPLIT_BYTES", 1)
    pa.parquet.write_table(changes(1), tmp_path / "input.parquet", row_group_size=50)
    far, near = create(tmp_path / "far", cluster.executor), create(tmp_path / "near")
    far.bulk_insert(ds.dataset(tmp_path / "input.parquet"))
    near.bulk_insert(changes(1))
    assert sum(b"input.parquet" in task for task in cluster.sent) == 4
    assert rows_of(far) == rows_of(near)


def test_a_worker_that_does_not_see_the_table_is_reported(tmp_path):
    class Elsewhere(Doubling):
        def run(self, content):
            return super().run(content.replace(b"ours", b"none"))

    table = create(tmp_path / "ours", Elsewhere().executor)
    with pytest.raises(lw.ClusterError, match="on a disk that they all mount"):
        table.upsert(changes(1))
    assert (table.history(), strays(table), (tmp_path / "none").exists()) == ([], [], False)


def test_cleaning_removes_the_staged_rows_of_a_dead_process_only(tmp_path):
    table = create(tmp_path / "table")
    storage = LocalStorage(tmp_path / "table")
    for path in ("dead/open", "dead/rows", "live/rows", "live/open"):
        storage.touch(path := f".hoodie/lakewright/scratch/{path}")
        if not path.endswith("live/open"):
            os.utime(storage.root / path, (time.time() - 4000,) * 2)
    table.maintenance.clean()
    assert sorted(path.split("/", 3)[3] for path in strays(table)) == ["live/open", "live/rows"]


@pytest.mark.parametrize(
    "executor", ["tcp://host:1", {"dask": "host"}, {"dask": "http://host:1"}, {"dask": "a:b@host:1"}, {"ray": "host:1"}]
)
def test_a_wrong_executor_is_refused_before_a_table_is_made(tmp_path, executor):
    with pytest.raises(lw.ConfigError, match="dask"):
        create(tmp_path / "table", executor)
    assert not (tmp_path / "table").exists()


def test_without_dask_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    table = create(tmp_path / "table", {"dask": "tcp://127.0.0.1:1", "min_size": 0})
    with pytest.raises(lw.ConfigError, match=r"lakewright\[dask\]"):
        table.upsert(changes(1))
    assert not any(b"127.0.0.1" in content for content in files_in(table).values())
