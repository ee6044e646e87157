import json

import pyarrow as pa
import pytest
import yaml

from lakewright import Table
from lakewright.project import Project
from tests.project.shop import statuses


def edit(shop, **settings):
    document = yaml.safe_load(shop.file.read_text())
    document["tables"]["orders"] |= settings
    shop.file.write_text(yaml.safe_dump(document))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("to", [[], ["--to", "new: ${place} #2"]])
def test_a_migrated_table_takes_over_where_the_old_one_stood(lakewright, shop, project, to):
    project.table("orders").delete(pa.table({"id": ["b"], "seq": [5]}))
    before = contents(shop.folder / "lake/orders")
    edit(shop, type="copy_on_write", partition_by="status", columns={"note": "string"})

    output = lakewright("migrate", "orders", *to).stdout
    assert "type is 'merge_on_read', not 'copy_on_write'" in output
    assert "carried 1 row, 1 tombstone and 2 checkpoints" in output
    assert "identical" in output
    edit(shop, **yaml.safe_load(output.splitlines()[-1]))
    assert "nothing new" in lakewright("ingest", "orders").stdout
    assert "nothing new" in lakewright("load", "orders").stdout

    shop.drop("orders", "b,3,late", "c,1,created")
    lakewright("ingest", "orders")
    with Project.open(shop.file) as migrated:
        assert statuses(migrated.table("orders")) == {"a": "paid", "c": "created"}
    assert contents(shop.folder / "lake/orders") == before


@pytest.mark.parametrize("command", ["validate", "load", "ingest", "window nightly", "compact orders", "read orders"])
def test_every_command_shows_a_difference_and_names_the_remedy(lakewright, shop, project, command):
    edit(shop, key=["id", "seq"])
    error = lakewright(*command.split(), status=1).stderr
    assert "key is ['id'], not ['id', 'seq']" in error
    assert "`lakewright migrate orders`" in error


def test_a_dry_run_writes_nothing_and_a_second_migration_overwrites_nothing(lakewright, shop, project):
    edit(shop, columns={"seq": "decimal(10,0)"})
    report = json.loads(lakewright("migrate", "orders", "--dry-run", "--json").stdout)
    assert report["changes"] == ["column 'seq' is int64, not decimal(10,0)"]
    assert (report["identical"], report["path_line"]) == (None, "path: ./lake/orders-migrated")
    assert not (shop.folder / "lake/orders-migrated").exists()

    lakewright("migrate", "orders")
    assert Table.open("lake/orders-migrated").schema.field("seq").type == pa.decimal128(10, 0)
    assert "already holds a table" in lakewright("migrate", "orders", status=1).stderr
    assert "table 'returns'" in lakewright("migrate", "orders", "--to", "lake/returns/x", status=1).stderr


def test_rows_that_differ_fail_the_command_and_deletes_are_forgotten_only_on_request(lakewright, shop, project):
    project.table("orders").upsert(pa.table({"id": ["c"], "seq": [1], "status": ["paid"]}))
    project.table("orders").delete(pa.table({"id": ["b"], "seq": [5]}))
    edit(shop, key="status")
    assert "--forget-deletes" in lakewright("migrate", "orders", status=1).stderr
    report = json.loads(lakewright("migrate", "orders", "--forget-deletes", "--json", status=1).stdout)
    assert [report[name] for name in ("rows_before", "rows_after", "tombstones_dropped")] == [2, 1, 1]


def test_settings_that_the_file_drops_are_dropped_and_the_old_rule_is_not_needed(lakewright, shop):
    rule = shop.folder / "rules.py"
    rule.write_text("import lakewright\nclass Last(lakewright.MergeRule):\n    def merge(self, a, b): return b\n")
    edit(shop, merge="rules:Last", partition_by="status", buckets=2)
    lakewright("load", "orders")
    rule.unlink()
    shop.configure()
    lakewright("migrate", "orders")
    with Project.open(shop.file) as project:
        assert Table.open("lake/orders-migrated").contract == project.table_config("orders").contract


def test_the_writers_are_paused_while_it_runs(project):
    holders = []
    project.migrate("orders", on_step=lambda _: holders.append(project.paused_by("orders")))
    assert "a migration" in holders[-1]
    assert project.paused_by("orders") is None
