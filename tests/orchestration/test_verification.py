"""The job `verify_tables` compares the fleet with its databases, on a schedule if the project gives one."""

import pytest

from dagster_lakewright.workspace import definitions_of
from tests.ingest.test_database_load import SqliteDatabase
from tests.orchestration.shop import RARELY


@pytest.fixture
def shop(shop):
    database = SqliteDatabase(shop.folder / "shop.db")
    database.run(
        "CREATE TABLE orders (id int, seq int, status text)",
        "INSERT INTO orders VALUES (1, 2, 'paid'), (2, 1, 'hush'), (3, 1, 'new')",
    )
    verify = {"database": {"url": database.url, "table": "orders"}}
    tables = shop._settings["tables"]
    shop.configure(tables=tables | {"orders": tables["orders"] | {"verify": verify}}, verification={"cron": RARELY})
    return shop


def test_it_has_a_schedule_only_if_the_project_gives_one(shop):
    def schedules():
        return {each.name: each.cron_schedule for each in definitions_of(shop.file).schedules}

    assert schedules()["verify_tables"] == RARELY
    shop.configure(verification=None)
    assert "verify_tables" not in schedules()


def test_it_takes_the_backlog_alerts_on_drift_alone_and_repairs_when_told_to(loaded, runs):
    loaded.change("orders", "1.csv", (1, 2, "paid"))

    runs.job("verify_tables")

    [alert] = loaded.alerts()
    assert (alert.kind, alert.table, "hush" in alert.cause) == ("drift", "orders", False)
    assert "1 changed (status in 1)" in alert.cause

    runs.job("verify_tables", repair=True)

    assert (loaded.alerts(), loaded.rows("orders")) == ([], [(1, 2, "paid"), (2, 1, "hush"), (3, 1, "new")])
