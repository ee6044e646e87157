import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lakewright as lw
from lakewright.commit.transaction import Transaction
from lakewright.execution.hashing import hash_text
from lakewright.format import key_file, layout
from lakewright.index import key_writer
from lakewright.index.key_files import KeyFiles
from lakewright.read.files import FileReader
from lakewright.storage import LocalStorage, open_storage
from tests.support.tables import ORDERS, TABLE_TYPES, batch, create_orders, key_files_from, order, state

KEYS = st.text("abc", min_size=1, max_size=3)

pytestmark = pytest.mark.usefixtures("every_base_file_has_a_key_file")


@pytest.fixture
def bases_read(monkeypatch):
    names, read = [], FileReader.base
    monkeypatch.setattr(
        FileReader, "base", lambda self, file, *more: names.append(file.name) or read(self, file, *more)
    )
    return names


def stored(table):
    return sorted(Path(table.location, layout.KEYS).glob("*"))


def loaded(folder, **settings):
    table = create_orders(folder, **settings)
    table.bulk_insert(batch(order("a", 10), order("b", 10), order("c", 10, region="us")))
    return table


def assert_settles_rightly(table):
    summary = table.upsert(batch(order("a", 9), order("b", 11), order("c", 9))).summary
    assert (summary.rows_inserted, summary.rows_updated, summary.rows_ignored) == (0, 1, 2)


def candidates(stored_keys, keys):
    """Each row whose fingerprint is that of one of the keys, with that key."""
    parts = key_file.encode(hash_text(pa.array(stored_keys, pa.string())), pa.table({"seq": [1]}), "subject")
    content = pa.py_buffer(b"".join(map(bytes, parts)))
    whole, fetched = np.frombuffer(content, np.uint8), np.full(content.size, 0xAB, np.uint8)

    def load(starts, ends):  # gives no byte that was not asked for
        for start, end in zip(starts, ends, strict=True):
            fetched[start:end] = whole[start:end]
        return fetched

    file = key_file.KeyFile(content.slice, content.size, "subject")
    rows, positions = file.find(load, key_file.LookupKeys(hash_text(pa.array(keys, pa.string()))))
    return [(row, keys[position]) for row, position in zip(rows.tolist(), positions, strict=True)]


@given(st.lists(KEYS, min_size=1, max_size=30), st.lists(KEYS, unique=True, min_size=1))
def test_a_key_file_gives_every_row_of_the_keys(stored_keys, keys):
    assert candidates(stored_keys, keys) == [(row, key) for row, key in enumerate(stored_keys) if key in keys]


def test_keys_are_found_among_many_pages():
    wanted = range(0, 300_000, 97)
    found = candidates(pa.array(np.arange(150_000)).cast(pa.string()), list(map(str, wanted)))
    assert found == [(number, str(number)) for number in wanted if number < 150_000]


def test_a_key_with_more_rows_than_a_page_holds_gets_no_key_file():
    assert key_file.encode(np.zeros(2**16, np.uint64), pa.table({}), "subject") is None


def test_a_key_file_takes_under_eight_bytes_a_row(tmp_path):
    rows = pa.table({"id": [f"{number:040}" for number in range(100_000)], "seq": np.arange(100_000)})
    table = lw.Table.create(tmp_path, rows.schema, key="id", ordering="seq")
    table.bulk_insert(rows)
    assert [7 < path.stat().st_size / len(rows) < 8 for path in stored(table)] == [True]


def test_rows_that_beat_every_stored_one_open_no_base_file(tmp_path, monkeypatch):
    table = loaded(tmp_path)
    monkeypatch.setattr("lakewright.read.files.open_base_file", lambda *_: pytest.fail("a base file was opened"))
    summary = lw.Table.open(table.location).upsert(batch(order("a", 10), order("b", 11, deleted=True))).summary
    assert (summary.rows_updated, summary.rows_deleted) == (1, 1)


def test_rising_keys_need_no_look_up(tmp_path, monkeypatch):
    table = loaded(tmp_path, small_file_limit=0)
    monkeypatch.setattr(KeyFiles, "find", lambda *_: pytest.fail("a key file was searched"))
    assert lw.Table.open(table.location).upsert(batch(order("d", 1), order("e", 1))).summary.rows_inserted == 2


def test_late_rows_are_confirmed_from_a_scratch_copy_once_many_have_come(tmp_path, monkeypatch):
    table = create_orders(tmp_path)
    table.bulk_insert(batch(*(order(f"k{n}", n) for n in range(40))))
    late = batch(*(order(f"k{n}", 20, "paid") for n in range(40)))
    assert [table.upsert(late).summary.rows_updated for _ in range(2)] == [21, 21]

    monkeypatch.setattr("lakewright.read.files.open_base_file", lambda *_: pytest.fail("a base file was opened"))
    assert table.upsert(late).summary.rows_updated == 21


def test_an_upsert_reads_no_whole_base_file(tmp_path, bases_read):
    table = loaded(tmp_path)
    assert_settles_rightly(lw.Table.open(table.location))
    assert (bases_read, len(stored(table))) == ([], 2)


@pytest.mark.parametrize("service", ["compact", "cluster"])
def test_a_service_writes_the_key_files_of_its_base_files(tmp_path, bases_read, service):
    table = loaded(tmp_path, small_file_limit=0)
    table.upsert(batch(order("a", 10, "paid") if service == "compact" else order("d", 10)))
    assert getattr(table.maintenance, service)().instant
    bases_read.clear()

    assert_settles_rightly(table)
    assert bases_read == []


def flipped(at):
    def flip(path):
        content = bytearray(path.read_bytes())
        content[at] ^= 1
        path.write_bytes(content)

    return flip


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(Path.unlink, id="gone"),
        pytest.param(lambda path: path.write_bytes(b""), id="empty"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:-9]), id="cut short"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[key_file.BLOCK_BYTES :]), id="a block less"),
        pytest.param(flipped(4), id="the directory"),
        pytest.param(flipped(255), id="an entry"),
        pytest.param(flipped(key_file.BLOCK_BYTES + 200), id="the ceiling"),
        pytest.param(flipped(-30), id="the footer"),
    ],
)
def test_a_lost_or_damaged_key_file_is_made_again(tmp_path, bases_read, damage):
    table = loaded(tmp_path)
    for path in stored(table):
        damage(path)

    assert_settles_rightly(table)
    assert len(bases_read) == 2
    assert table.upsert(batch(order("c", 8))).summary.rows_ignored == 1
    table.maintenance.clean()
    assert (len(bases_read), len(stored(table))) == (2, 2)


def test_the_key_file_of_another_base_file_is_not_believed(tmp_path):
    table = loaded(tmp_path)
    first, second = stored(table)
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])

    assert_settles_rightly(table)
    assert state(table, ["id", "seq", "region"]) == [("a", 10, "eu"), ("b", 11, "eu"), ("c", 10, "us")]


def test_key_files_may_go_while_a_handle_knows_them(tmp_path):
    table = loaded(tmp_path)
    table.upsert(batch(order("a", 1)))
    shutil.rmtree(Path(table.location, layout.KEYS))

    assert_settles_rightly(table)


def test_a_wider_ordering_column_gets_new_key_files(tmp_path):
    narrow = pa.table({"id": ["a", "b"], "seq": pa.array([10, 10], pa.int32())})
    table = lw.Table.create(tmp_path, narrow.schema, key="id", ordering="seq", type="merge_on_read")
    table.bulk_insert(narrow)
    before = stored(table)

    table.upsert(pa.table({"id": ["a", "b"], "seq": [9, 2**40]}))
    table.maintenance.clean()

    assert state(table) == [("a", 10), ("b", 2**40)]
    assert len(stored(table)) == 1
    assert stored(table) != before


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_cleaning_keeps_only_those_of_current_base_files(tmp_path, bases_read, type):
    table = loaded(tmp_path, type=type)
    table.upsert(batch(order("a", 10, "paid")))
    table.maintenance.compact()
    assert len(stored(table)) == 3

    table.maintenance.clean()

    assert len(stored(table)) == 2
    bases_read.clear()
    assert table.upsert(batch(order("aa", 1, deleted=True))).summary.rows_ignored == 1
    assert bases_read == []


def test_cleaning_spares_those_of_a_write_under_way(tmp_path):
    table = loaded(tmp_path, type="copy_on_write")

    class CleanedMeanwhile(LocalStorage):
        def table_lock(self, clock, expiry):
            lock = super().table_lock(clock, expiry)
            acquire = lock.acquire
            lock.acquire = lambda timeout: (table.maintenance.clean(), acquire(timeout))[1]
            return lock

    commit = lw.Table.open(CleanedMeanwhile(Path(table.location))).upsert(batch(order("a", 11)))

    assert [path for path in stored(table) if path.name.startswith(commit.requested)]


def test_a_restored_base_file_is_searched_rightly(tmp_path):
    table = loaded(tmp_path, type="copy_on_write")
    saved = table.history()[-1].requested
    table.maintenance.savepoint(saved)
    table.upsert(batch(order("b", 50)))
    table.maintenance.clean()
    table.upsert(batch(order("b", 1)))
    table.maintenance.restore(saved)

    assert_settles_rightly(table)


@pytest.mark.parametrize("keys", [3, 700])
def test_an_input_beyond_memory_with_few_keys_is_looked_up(tmp_path, bases_read, keys):
    noise = np.random.default_rng(1)
    table = create_orders(tmp_path, memory_budget=2**18)
    table.bulk_insert(batch(*(order(str(n), 10, noise.bytes(100).hex()) for n in range(2000))))

    rows = (order(str(3 * n), 9 + n % 2 * 2, "x" * (200_000 // keys)) for n in range(keys))
    summary = table.upsert(batch(*rows)).summary

    known = min(keys, 667)
    assert (summary.rows_updated, summary.rows_inserted) == (known // 2, keys - known)
    assert len(bases_read) <= 1  # for a scratch copy, if the keys take several rounds


@pytest.mark.s3
def test_on_s3_few_keys_fetch_few_blocks(s3, monkeypatch):
    from lakewright.storage.s3.storage import S3Storage

    rows = pa.table({"id": np.arange(400_000), "seq": np.ones(400_000, np.int64)})
    lw.Table.create(s3, rows.schema, key="id", ordering="seq", type="merge_on_read").bulk_insert(rows)
    sizes, read = [], S3Storage.read_range
    monkeypatch.setattr(S3Storage, "read_range", lambda *given: sizes.append(given[-1]) or read(*given))
    table = lw.Table.open(s3)

    assert table.upsert(pa.table({"id": [123_456], "seq": [2]})).summary.rows_updated == 1
    assert sum(sizes) <= 2**16
    late = table.upsert(pa.table({"id": np.arange(0, 400_000, 7), "seq": np.zeros(57_143, np.int64)}))
    assert late.summary.rows_ignored == 57_143


def test_a_small_base_file_with_many_keys_has_a_key_file(tmp_path, bases_read):
    rows = pa.table({"id": np.arange(300_000), "seq": np.ones(300_000, np.int64)})
    table = lw.Table.create(tmp_path, rows.schema, key="id", ordering="seq", type="merge_on_read")
    with key_files_from(2**30):
        table.bulk_insert(rows)
        late = table.upsert(pa.table({"id": [7], "seq": [0]}))
    assert (late.summary.rows_ignored, bases_read) == (1, [])


def test_a_base_file_with_too_many_rows_is_read_and_nothing_is_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(key_file, "MOST_ROWS", 1)
    table = loaded(tmp_path)
    monkeypatch.setattr(key_writer.KeyFileWriter, "add", lambda *_: pytest.fail("a key file was begun"))
    assert_settles_rightly(table)


@pytest.mark.s3
def test_without_scratch_space_the_base_files_are_read(s3, monkeypatch, bases_read, caplog):
    table = lw.Table.create(s3, ORDERS, key="id", ordering="seq", partition_by="region", type="merge_on_read")
    table.bulk_insert(batch(order("a", 10), order("b", 10), order("c", 10, region="us")))
    monkeypatch.setattr(os, "pwrite", lambda *_: 0)
    assert_settles_rightly(table)
    assert (len(bases_read), len(open_storage(s3).list(layout.KEYS))) == (2, 2)
    assert "TMPDIR" in caplog.text


def test_a_write_that_fails_leaves_no_key_file(tmp_path, monkeypatch):
    table = loaded(tmp_path, type="copy_on_write")
    before = stored(table)

    def refuse(*_):
        assert len(stored(table)) > len(before)
        raise lw.DataError("refused")

    monkeypatch.setattr(Transaction, "complete", refuse)
    with pytest.raises(lw.DataError, match="refused"):
        table.upsert(batch(order("a", 11)))
    assert stored(table) == before
