import pytest

import lakewright as lw
from lakewright.index.cache import CachedSlice
from tests.support.tables import batch, create_orders, order, state


@pytest.fixture
def searched(monkeypatch):
    """The partitions of the slices that look-ups have searched."""
    partitions, of = [], CachedSlice.of
    monkeypatch.setattr(CachedSlice, "of", lambda reader, each: partitions.append(each.partition) or of(reader, each))
    return partitions


@pytest.fixture
def table(tmp_path):
    """Every partition's keys span the whole range."""
    table = create_orders(tmp_path)
    table.bulk_insert(batch(*(order(f"{end}{n}", 1, region=f"r{n}") for n in range(40) for end in "az")))
    table.upsert(batch(order("a9", 2, region="r9")))
    return table


def test_a_warm_writer_searches_only_the_slices_that_hold_a_key_or_have_changed(table, searched):
    searched.clear()
    summary = table.upsert(batch(order("z7", 2, region="r8"), order("m", 1, region="r8"))).summary
    assert (sorted(searched), summary.rows_updated, summary.rows_inserted) == (["region=r7", "region=r9"], 1, 1)


def test_a_key_that_another_process_wrote_is_found(table):
    lw.Table.open(table.location).upsert(batch(order("m", 5, region="r3")))
    for seq in (2, 3, 4):
        assert table.upsert(batch(order("m", seq, region="r4"))).summary.rows_ignored == 1
    assert state(table, ["seq", "region"], where="id = 'm'") == [(5, "r3")]
