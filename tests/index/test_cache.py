import shutil

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.index import cache
from lakewright.read.files import FileReader
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import LocalStorage
from tests.support.tables import batch, create_orders, order, state


@pytest.fixture
def opened(monkeypatch):
    """The log blocks that have been decoded."""
    blocks, read = [], FileReader.block
    monkeypatch.setattr(FileReader, "block", lambda reader, block: blocks.append(block) or read(reader, block))
    return blocks


@pytest.fixture
def elsewhere(monkeypatch):
    """As if another process wrote each log."""
    monkeypatch.setattr(cache._just_written, "most_entries", 0)


def with_logs(folder, *versions):
    table = create_orders(folder)
    table.bulk_insert(batch(order("a", 1), order("b", 1)))
    for seq in versions:
        table.upsert(batch(order("a", seq)))
    return table


def test_a_write_does_not_open_the_logs_that_its_process_wrote(tmp_path, opened):
    table = with_logs(tmp_path, 2, 30, 4, 5)

    late = table.upsert(batch(order("a", 20)))

    assert (opened, late.summary.rows_ignored) == ([], 1)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([-5, 0, 5]),
        pa.array([-5, 0, 5], pa.int32()),
        pa.array([-5, 0, 5], pa.timestamp("us", "UTC")),
        pa.array(["", "a", "b"]),
    ],
)
@pytest.mark.parametrize("version", [6, 9])
def test_what_is_cached_is_what_the_files_hold(tmp_path, values, version):
    def rows(keys, places, deleted):
        return pa.table({"id": list(keys), "seq": values.take(places), "gone": [key in deleted for key in keys]})

    schema, contract = rows("a", [0], "").schema, {"key": "id", "ordering": "seq", "delete_marker": "gone"}
    table = lw.Table.create(tmp_path / "t", schema, type="merge_on_read", version=version, **contract)
    table.bulk_insert(rows("abcde", [0, 0, 1, 1, 2], ""))
    table.upsert(rows("a", [0], ""))
    table.upsert(rows("abce", [1, 1, 2, 0], "bc"))
    table.upsert(rows("bd", [2, None], "d"))
    table.upsert(rows("ab", [1, 2], "a"))
    shutil.copytree(table.location, tmp_path / "copy")

    def versions(storage):
        snapshot = Snapshot.load(storage)
        reader = SliceReader.of(snapshot, [RECORD_KEY, "seq"], 2**20)
        (found,) = cache.CachedSlice.of(reader, *snapshot.file_slices).versions()
        return found.rows.to_pylist(), found.in_base, found.hashes.tolist()

    assert versions(LocalStorage(tmp_path / "t")) == versions(LocalStorage(tmp_path / "copy"))


def test_a_write_opens_only_the_logs_that_came_since_the_last(tmp_path, opened, elsewhere):
    table = with_logs(tmp_path, 2, 30, 4, 5)
    opened.clear()

    late = table.upsert(batch(order("a", 20)))

    assert (len(opened), late.summary.rows_ignored) == (1, 1)


@pytest.mark.parametrize("limit", ["_MOST_BYTES_OF_A_SLICE", "_reads.most_bytes", "_reads.most_entries"])
def test_nothing_is_cached_past_a_limit(tmp_path, opened, elsewhere, monkeypatch, limit):
    monkeypatch.setattr(f"{cache.__name__}.{limit}", 0)
    table = with_logs(tmp_path, 2, 30, 4)
    opened.clear()

    late = table.upsert(batch(order("a", 20)))

    assert (len(opened), late.summary.rows_ignored) == (3, 1)


def test_a_log_that_is_gone_from_the_table_is_forgotten(tmp_path):
    table = with_logs(tmp_path / "live", 2, 3)
    shutil.copytree(table.location, tmp_path / "backup")
    for seq in (50, 51):
        table.upsert(batch(order("a", seq)))
    shutil.rmtree(table.location)
    shutil.copytree(tmp_path / "backup", table.location)

    assert table.upsert(batch(order("a", 20))).summary.rows_updated == 1
    assert state(table) == [("a", 20), ("b", 1)]
