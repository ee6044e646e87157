import shutil

import pytest

from lakewright.index import remembered
from lakewright.read.files import FileReader
from tests.tables import batch, create_orders, order, state


@pytest.fixture
def opened(monkeypatch):
    """The log blocks that have been decoded."""
    blocks, read = [], FileReader.block
    monkeypatch.setattr(FileReader, "block", lambda reader, block: blocks.append(block) or read(reader, block))
    return blocks


def with_logs(folder, *versions):
    table = create_orders(folder)
    table.bulk_insert(batch(order("a", 1), order("b", 1)))
    for seq in versions:
        table.upsert(batch(order("a", seq)))
    return table


def test_a_write_opens_only_the_logs_that_came_since_the_last(tmp_path, opened):
    table = with_logs(tmp_path, 2, 30, 4, 5)
    opened.clear()

    late = table.upsert(batch(order("a", 20)))

    assert (len(opened), late.summary.rows_ignored) == (1, 1)


@pytest.mark.parametrize("limit", ["_MOST_BYTES_OF_A_SLICE", "_reads.most_bytes", "_reads.most_entries"])
def test_nothing_is_remembered_past_a_limit(tmp_path, opened, monkeypatch, limit):
    monkeypatch.setattr(f"{remembered.__name__}.{limit}", 0)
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
