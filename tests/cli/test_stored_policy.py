"""A project's policy is stored in its tables, so a command keeps to it from any folder."""

from datetime import UTC, datetime, timedelta

import pytest

import lakewright as lw
from lakewright.project import Project
from tests.support.tables import SteppingClock, batch, create_orders, order

DEFAULTS = {"type": "merge_on_read", "key": "id", "ordering": "seq"}


def cleanable_after(location, **span):
    clock = SteppingClock(datetime.now(UTC) + timedelta(**span))
    return lw.Table.open(location, clock=clock).maintenance.clean(dry_run=True).files


def test_cleaning_from_another_folder_keeps_what_the_project_retains(lakewright, shop, monkeypatch):
    shop.configure(cleaning={"retain": "30d"})
    lakewright("load", "orders")
    table = lw.Table.open(shop.folder / "lake/orders")
    for seq in range(2, 8):
        table.upsert(batch(order("a", seq)))
        table.maintenance.compact()

    monkeypatch.chdir(shop.folder / "exports")
    assert "nothing to clean" in lakewright("clean", table.location).stdout
    assert (cleanable_after(table.location, days=29), cleanable_after(table.location, days=31)) == (0, 12)


def test_a_table_keeps_a_day_unless_it_is_created_with_a_retention(tmp_path):
    plain = create_orders(tmp_path / "a", "copy_on_write")
    weekly = create_orders(tmp_path / "b", "copy_on_write", retain="7d")
    for table in (plain, weekly):
        table.upsert(batch(order("a", 1)))
        table.upsert(batch(order("a", 2)))

    assert [cleanable_after(plain.location, hours=hours) for hours in (23, 25)] == [0, 1]
    assert [cleanable_after(weekly.location, days=days) for days in (6, 8)] == [0, 1]
    assert lw.Table.open(weekly.location, retain_commits=1).maintenance.clean().files == 1
    with pytest.raises(lw.ConfigError, match="only one of"):
        lw.Table.open(weekly.location, retain="1d", retain_commits=1)


def test_a_setting_is_stored_by_the_next_run_and_ends_when_it_leaves_the_file(lakewright, shop):
    lakewright("load", "orders")
    location = shop.folder / "lake/orders"
    settings = {"tombstone_ttl": "9d", "sort_by": "status", "max_file_size": "8MiB", "retain_commits": 3}
    shop.configure(defaults=DEFAULTS | settings, cleaning={"retain": "2d"})
    lakewright("clean", "orders", "--dry-run")
    assert lw.Table.open(location).policy.tombstone_ttl is None

    lakewright("ingest", "orders")
    policy = lw.Table.open(location).policy
    assert (policy.tombstone_ttl, policy.sort_by, policy.max_file_size) == (timedelta(days=9), ("status",), 2**23)
    assert (policy.retain, policy.retain_commits) == (None, 3)

    shop.configure()
    with Project.open(shop.file) as project:
        assert project.table("orders").policy.tombstone_ttl is None
    lakewright("compact", "orders")
    assert lw.Table.open(location).policy == type(policy)()


def test_a_migrated_table_has_the_retention_too(lakewright, shop):
    shop.configure(cleaning={"retain": "30d"})
    lakewright("load", "orders")
    lakewright("migrate", "orders", "--to", "copy")
    assert lw.Table.open("copy").policy.retain == timedelta(days=30)


@pytest.mark.parametrize(("readers", "due"), [(["trino"], ["compact"]), (["athena"], [])])
def test_compaction_is_due_as_soon_as_trino_would_see_a_moved_row_twice(lakewright, shop, readers, due):
    shop.configure(defaults=DEFAULTS | {"partition_by": "status"}, readers=readers)
    lakewright("load", "orders")
    shop.drop("orders", "b,2,created")
    lakewright("ingest", "orders")
    table = lw.Table.open(shop.folder / "lake/orders")
    assert table.maintenance.health().needs == ()

    shop.drop("orders", "a,2,paid")
    lakewright("ingest", "orders")
    assert [need.service for need in table.maintenance.health().needs] == due
    lakewright("maintain", "orders")
    assert table.scan("read_optimized").count() == (2 if due else 3)


@pytest.mark.parametrize("command", [("expire", "orders", "--ttl"), ("clean", "orders", "--retain")])
def test_minutes_that_may_mean_months_destroy_nothing(lakewright, shop, command):
    assert "write 90d for three months" in lakewright(*command, "3m", status=1).stderr
