"""The view that a writer advances by the timeline equals the one that a listing gives."""

import random

import pytest

import lakewright as lw
from lakewright.interop.sharing import open_committer
from lakewright.snapshot.snapshot import Snapshot
from tests.support.faults import Intercepted
from tests.support.outsider import Outsider
from tests.support.tables import batch, create_orders, order


def warm_slices(table):
    committer = open_committer(table.context)
    with committer.writing():
        return committer.snapshot().slices_by_group


@pytest.mark.slow
@pytest.mark.parametrize(("type", "version"), [("merge_on_read", 9), ("merge_on_read", 6), ("copy_on_write", 9)])
@pytest.mark.parametrize("seed", range(2))
def test_it_equals_a_listing_whatever_others_do(tmp_path, type, version, seed):
    rng, table = random.Random(seed), create_orders(tmp_path, type, version=version, outside_writers="take_turns")
    other = lw.Table.open(table.location, outside_writers="take_turns")

    def rows():
        return batch(*(order(str(rng.randrange(9)), rng.randrange(99), region=rng.choice("abc")) for _ in range(2)))

    steps = [
        *[lambda: table.upsert(rows()), lambda: other.upsert(rows())] * 3,
        lambda: other.maintenance.compact(step="schedule"),
        lambda: other.maintenance.compact(),
        lambda: other.maintenance.compact_logs(),
        lambda: other.maintenance.cluster(),
        lambda: other.maintenance.clean(retain_commits=2),
        lambda: other.maintenance.archive(2),
        lambda: other.delete_partitions(["region=c"]),
        lambda: Outsider(other).upsert(order("theirs", 1, region="a")),
    ]
    table.upsert(rows())
    for _ in range(20):
        for step in rng.choices(steps, k=rng.choice([1, 1, 4])):
            step()
        assert list(warm_slices(table).values()) == Snapshot.load(other.context.storage).latest_slices


def test_a_commit_lists_only_the_partition_in_which_it_starts_a_log(tmp_path):
    listed = []
    create_orders(tmp_path).bulk_insert(batch(*(order(name, 1, region=name) for name in "abc")))
    table = lw.Table.open(
        Intercepted(tmp_path / "orders", lambda method, path: method == "list" and listed.append(path))
    )
    table.upsert(batch(order("a", 2, region="a")))
    before = warm_slices(table)
    listed.clear()
    table.upsert(batch(order("b", 2, region="b")))
    assert [path for path in listed if not path.startswith(".hoodie")] == ["region=b"]
    assert [group.partition for group, now in warm_slices(table).items() if now is not before[group]] == ["region=b"]


def test_it_holds_no_more_files_as_a_group_is_rewritten_and_cleaning_still_finds_them_all(tmp_path):
    table = create_orders(tmp_path, "copy_on_write")
    for seq in range(6):
        table.upsert(batch(order("a", seq)))
    committer = open_committer(table.context)
    with committer.writing():
        snapshot = committer.snapshot()
        (group,) = snapshot.slices_by_group
        assert len(list(snapshot.present_inventory.files(group))) == 1
        assert len(list(snapshot.inventory.files(group))) == 6

    table.maintenance.clean(retain_commits=1)

    assert len(list(tmp_path.glob("orders/*/*.parquet"))) <= 2
