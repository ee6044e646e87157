"""What two overlapping writers may both commit, and what makes the slower one write again."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fastavro
import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.services.log_compaction import LogCompaction
from tests.support.faults import Intercepted, Killed, dying_at, is_data_file, once
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state

NON_BLOCKING = {"buckets": 1, "concurrency": "non_blocking"}


def overtaken(table, slow, meanwhile):
    """Upsert `slow` while `meanwhile` runs from start to end. Return whether the upsert had to be redone."""
    first_attempt = []

    def note_and_run():
        first_attempt.append(table.history()[-1].requested)
        meanwhile()

    commit = lw.Table.open(Intercepted(table.location, once(is_data_file, note_and_run))).upsert(slow)
    assert {instant.state for instant in table.history()} == {"completed"}
    return commit.requested != first_attempt[0]


def gone(id, seq, region="eu"):
    return order(id, seq, region=region, deleted=True)


@pytest.fixture(params=TABLE_TYPES)
def table(tmp_path, request):
    table = create_orders(tmp_path, request.param)
    table.upsert(batch(order("a", 1), order("b", 1), order("c", 1, region="us"), order("d", 1, region="us")))
    return table


def test_writers_of_other_keys_and_groups_both_commit_with_their_tombstones(table):
    table.upsert(batch(gone("old", 5)))
    theirs = batch(gone("c", 5, "us"), gone("old", 9))
    assert not overtaken(table, batch(gone("a", 5), order("b", 2)), lambda: table.upsert(theirs))
    table.maintenance.compact()
    table.maintenance.clean(retain_commits=1)
    table.upsert(batch(order("a", 4), order("c", 4), order("old", 8)))
    assert state(table) == [("b", 2), ("d", 1)]


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        pytest.param(order("b", 2), [("a", 2), ("b", 2), ("new", 5)], id="the same file group"),
        pytest.param(order("new", 6, region="jp"), [("a", 2), ("b", 1), ("new", 6)], id="a new key in another group"),
        pytest.param(gone("new", 6, "jp"), [("a", 2), ("b", 1)], id="a tombstone"),
    ],
)
def test_a_conflict_is_redone(table, theirs, expected):
    assert overtaken(table, batch(order("a", 2), order("new", 5)), lambda: table.upsert(batch(theirs)))
    assert [row for row in state(table) if row[0] not in "cd"] == expected


def test_a_schema_change_is_not_undone_by_a_slower_writer(table):
    wider = batch(order("c", 2, region="us")).append_column("note", pa.array(["kept"]))
    assert overtaken(table, batch(order("a", 2)), lambda: table.upsert(wider))
    assert ("c", "kept") in state(table, ["id", "note"])


def test_a_write_is_not_lost_in_a_partition_dropped_meanwhile(table):
    assert overtaken(table, batch(order("a", 2)), lambda: table.delete_partitions(["region=eu"]))
    assert state(table, partitions=["region=eu"]) == [("a", 2)]


def test_an_overwrite_also_replaces_a_group_made_meanwhile(tmp_path):
    table = create_orders(tmp_path)
    hook = once(is_data_file, lambda: table.upsert(batch(order("theirs", 1))))
    lw.Table.open(Intercepted(table.location, hook)).insert_overwrite(batch(order("ours", 1)))
    assert state(table) == [("ours", 1)]


def test_a_bucket_gets_one_group(tmp_path):
    table = create_orders(tmp_path, buckets=1)
    assert overtaken(table, batch(order("a", 1)), lambda: table.upsert(batch(order("b", 1))))
    assert len(table.file_slices()) == 1


def test_a_group_that_another_engine_is_clustering_is_not_written(table):

    group = table.file_slices()[0]
    text = {
        "type": "record",
        "name": "Slice",
        "fields": [{"name": n, "type": "string"} for n in ("partitionPath", "fileId")],
    }
    for field, kind in [("slices", "array"), ("inputGroups", "array"), ("clusteringPlan", None)]:
        inner = {"type": kind, "items": text} if kind else text
        text = {"type": "record", "name": f"Holds_{field}", "fields": [{"name": field, "type": inner}]}
    plan = {"clusteringPlan": {"inputGroups": [{"slices": [{"partitionPath": "region=eu", "fileId": group.file_id}]}]}}
    with Path(table.location, f".hoodie/timeline/{table.history()[-1].completed}.clustering.requested").open(
        "wb"
    ) as file:
        fastavro.writer(file, text, [plan])
    with pytest.raises(lw.BusyError, match="let the clustering finish"):
        table.upsert(batch(order("a", 2)))
    table.upsert(batch(order("c", 2, region="us")))
    assert state(table) == [("a", 1), ("b", 1), ("c", 2), ("d", 1)]


@pytest.mark.parametrize(("merge", "winner"), [("event_time", 3), ("commit_time", 2)])
def test_non_blocking_writers_share_a_new_group_and_its_keys(tmp_path, merge, winner):
    table = create_orders(tmp_path, merge=merge, **NON_BLOCKING)
    assert not overtaken(table, batch(order("k", 3), order("a", 1)), lambda: table.upsert(batch(order("k", 2))))
    assert [(len(each.logs), each.base) for each in table.file_slices()] == [(2, None)]
    table.maintenance.compact()
    assert state(table) == state(table, view="read_optimized") == [("a", 1), ("k", winner)]


def test_a_non_blocking_log_joins_the_slice_of_a_compaction_that_overtook_it(tmp_path):
    table = create_orders(tmp_path, **NON_BLOCKING)

    def meanwhile():
        table.upsert(batch(order("k", 2)))
        table.maintenance.compact()
        table.maintenance.clean(retain_commits=1)

    assert not overtaken(table, batch(order("k", 3)), meanwhile)
    table.maintenance.clean(retain_commits=1)
    assert (state(table), state(table, view="read_optimized")) == ([("k", 3)], [("k", 2)])


@pytest.mark.parametrize(("ours", "theirs"), [(order("k", 1), gone("k", 2)), (gone("k", 2), order("k", 1))])
def test_non_blocking_writers_still_respect_deletes(tmp_path, ours, theirs):
    table = create_orders(tmp_path, **NON_BLOCKING)
    assert overtaken(table, batch(ours, order("a", 1)), lambda: table.upsert(batch(theirs)))
    assert state(table) == [("a", 1)]


def test_a_non_blocking_bucket_has_one_id_in_every_partition(tmp_path):
    table = create_orders(tmp_path, **NON_BLOCKING)
    table.upsert(batch(order("a", 1), order("b", 1, region="us")))
    assert len({each.file_id for each in table.file_slices()}) == 1
    assert state(table) == [("a", 1), ("b", 1)]


def test_non_blocking_writes_go_on_in_a_partition_that_was_replaced(tmp_path):
    table = create_orders(tmp_path, **NON_BLOCKING)
    for seq in (1, 2):
        table.upsert(batch(order("dropped", seq)))
        table.delete_partitions(["region=eu"])
    table.upsert(batch(order("a", 1)))
    assert state(table) == [("a", 1)]


@pytest.mark.parametrize("lacking", [{"buckets": None}, {"type": "copy_on_write"}, {"merge": "partial"}])
def test_non_blocking_concurrency_is_refused_where_readers_could_not_merge(tmp_path, lacking):
    with pytest.raises(lw.ConfigError, match="non_blocking"):
        create_orders(tmp_path, **NON_BLOCKING | lacking)


def test_no_small_file_is_rewritten_under_a_write_that_may_log_to_it(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    assert not overtaken(table, batch(order("a", 2)), lambda: table.upsert(batch(order("new", 1))))
    assert len(table.file_slices()) == 2


@pytest.mark.slow
def test_a_rewrite_is_redone_if_a_log_compaction_of_its_slice_completes_meanwhile(tmp_path):
    """The joined log would otherwise follow the new base file, and bring the old rows back."""
    table = create_orders(tmp_path, ordering=None)
    for seq in (1, 2, 3):
        table.upsert(batch(order("a", seq)))
    with pytest.raises(Killed):  # beside a pending write, a small slice is rewritten
        dying_at(table, is_data_file).upsert(batch(order("other", 1, region="us")))
    joined, may_commit = threading.Event(), threading.Event()

    def wait_to_commit():
        joined.set()
        assert may_commit.wait(60)

    with ThreadPoolExecutor() as pool:
        joining = pool.submit(LogCompaction(table.context, before_commit=wait_to_commit).execute)
        assert joined.wait(60)
        let_it_complete = once(is_data_file, lambda: (may_commit.set(), joining.result()))
        lw.Table.open(Intercepted(table.location, let_it_complete)).upsert(batch(order("a", 4)))
    assert (joining.result().slices, state(table)) == (1, [("a", 4)])
