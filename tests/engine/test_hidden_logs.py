"""Spark misses a log that follows an uncommitted base file in its group, so no commit may leave one there."""

import random

import pyarrow as pa
import pytest

import lakewright as lw
from tests.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.foreign import foreign_table
from tests.tables import batch, create_orders, order, state

COLUMNS = pa.schema({"id": pa.int64(), "seq": pa.int64(), "value": pa.string()})
ONE_BUCKET = {"hoodie.index.type": "BUCKET", "hoodie.bucket.index.num.buckets": 1}
CHANGE_THE_UNORDERED_ROW = "import pyarrow; table.upsert(pyarrow.table({'id': [1], 'seq': [5], 'value': ['dead']}))"


def change(id, seq):
    return pa.table({"id": [id], "seq": [seq], "value": ["changed"]}, COLUMNS)


def log_counts(table):
    return [len(each.logs) for each in table.file_slices()]


@pytest.fixture(params=["large", "bucket"])
def unordered(request, tmp_path):
    """A file that writers log to whatever is pending, and that a change of its row 1 rewrites all the same."""
    is_large = request.param == "large"
    value = random.Random(0).randbytes(9 * 2**20 if is_large else 1).hex()
    rows = [{"id": 1, "seq": None, "value": "stored"}, {"id": 2, "seq": 1, "value": value}]
    path = foreign_table(tmp_path, COLUMNS, [(str(row["id"]), "", row, "00000000") for row in rows])
    lw.adopt(path, options={} if is_large else ONE_BUCKET)
    return lw.Table.open(path)


def test_a_large_file_or_a_bucket_beside_a_dead_writes_base_file(unordered):
    run_and_kill_before_commit(unordered, CHANGE_THE_UNORDERED_ROW)
    unordered.upsert(change(2, 2))
    assert (state(unordered), log_counts(unordered)) == ([(1, None), (2, 2)], [0])
    unordered.upsert(change(2, 3))
    assert (state(unordered), log_counts(unordered)) == ([(1, None), (2, 3)], [1])


def test_a_large_file_or_a_bucket_beside_a_write_that_died_meanwhile(unordered):
    dies = once(is_data_file, lambda: run_and_kill_before_commit(unordered, CHANGE_THE_UNORDERED_ROW))
    lw.Table.open(Intercepted(unordered.location, dies)).upsert(change(2, 2))
    assert (state(unordered), log_counts(unordered)) == ([(1, None), (2, 2)], [0])


def test_a_large_file_or_a_bucket_takes_a_log_beside_a_dead_write_that_only_logged(unordered):
    run_and_kill_before_commit(unordered, CHANGE_THE_UNORDERED_ROW.replace("[1]", "[2]"))
    unordered.upsert(change(2, 2))
    assert (state(unordered), log_counts(unordered)) == ([(1, None), (2, 2)], [1])


def test_nobody_can_commit_while_a_large_file_or_a_bucket_is_rewritten(unordered):
    lock, was_free = Intercepted(unordered.location).table_lock(None, None), []

    def try_the_lock(method, path):
        if is_data_file(method, path):
            was_free.append(lock.acquire(timeout=0))
            if was_free[-1]:
                lock.release()

    lw.Table.open(Intercepted(unordered.location, try_the_lock)).upsert(change(1, 1))
    assert (was_free, state(unordered), log_counts(unordered)) == ([False], [(1, 1), (2, 1)], [0])
    assert {instant.state for instant in unordered.history()} == {"completed"}


def test_no_log_is_committed_behind_a_dead_writes_base_file(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    run_and_kill_before_commit(table, "table.upsert(batch(order('new', 1)))")
    table.upsert(batch(order("a", 2)))
    assert (state(table), [each.logs for each in table.file_slices()]) == ([("a", 2)], [()])
    table.upsert(batch(order("a", 3)))
    assert (state(table), [len(each.logs) for each in table.file_slices()]) == ([("a", 3)], [1])


def test_no_log_is_committed_behind_the_base_file_of_a_write_that_began_meanwhile(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    dies = once(is_data_file, lambda: run_and_kill_before_commit(table, "table.upsert(batch(order('a', 3)))"))
    lw.Table.open(Intercepted(table.location, dies)).upsert(batch(order("a", 2)))
    assert (state(table), [each.logs for each in table.file_slices()]) == ([("a", 2)], [()])
