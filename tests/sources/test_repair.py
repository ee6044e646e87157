"""`verify` tells lag from drift, and a repair makes a table equal its database while its stream goes on."""

import json
import random
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

import lakewright as lw
from lakewright.cli.main import app
from lakewright.ingest.verification import Difference, comparison
from lakewright.project import Project, verifying
from tests.sources.events import TOAST, wal

SHOP = {"database": {"url": "sqlite:///shop.db", "table": "orders"}}


class NoWaiting(lw.Clock):
    """It skips every sleep, and runs the next of `meanwhile` in its place."""

    def __init__(self, *meanwhile):
        self.slept, self._meanwhile = 0, list(meanwhile)

    def elapsed(self):
        return super().elapsed() + self.slept

    def sleep(self, seconds):
        self.slept += seconds
        if self._meanwhile:
            self._meanwhile.pop(0)()


class Shop:
    """A database whose changes are sent as Debezium's, unless they are `untold`."""

    def __init__(self, orders, connector):
        self.orders, self._connector, self._lsn, self.unsent = orders, connector, 100, []
        self.sql("CREATE TABLE orders (id integer PRIMARY KEY, title text, body text, region text)")

    def sql(self, statement, *parameters):
        with closing(sqlite3.connect(self.orders.folder / "shop.db")) as connection, connection:
            return connection.execute(statement, parameters).fetchall()

    def put(self, id, title, body="b", region="eu", untold=False, **sent):
        self.sql("INSERT OR REPLACE INTO orders (id, title, body, region) VALUES (?, ?, ?, ?)", id, title, body, region)
        self._log(untold, "u", {"id": id, "title": title, "body": body, "region": region} | sent.get("as_sent", {}))

    def delete(self, id, untold=False):
        self.sql("DELETE FROM orders WHERE id = ?", id)
        self._log(untold, "d", {"id": id})

    def _log(self, untold, op, row):
        self._lsn += 10
        if not untold:
            self.unsent.append((op, wal(self._lsn, self._lsn), row))

    def send(self, count=None):
        for _ in self.unsent[:count]:
            self._connector.send(*self.unsent.pop(0))

    def stream(self, count=None):
        self.send(count)
        self.orders.ingest()

    def call(self, method, clock=None, **options):
        with Project.open(self.orders.folder, clock=clock or NoWaiting()) as project:
            return getattr(project.sources("orders"), method)(**options)

    def assert_equal(self):
        assert self.orders.rows("id", "title", "body", "region") == self.sql("SELECT * FROM orders ORDER BY id")


@pytest.fixture
def shop(orders, db):
    orders.configure(verify=SHOP)
    return Shop(orders, db)


def fill(shop, count=6):
    for id in range(1, count + 1):
        shop.put(id, "first")
    shop.stream()


def drift(shop):
    """Leave key 1 changed, 2 moved, 3 extra, 4 behind a tombstone, and 9 missing."""
    shop.delete(4)
    shop.stream()
    shop.put(1, None, untold=True)
    shop.put(2, "second", region="us", untold=True)
    shop.delete(3, untold=True)
    shop.put(4, "back", untold=True)
    shop.put(9, "new", untold=True)


def test_verify_names_the_columns_that_differ_and_sets_the_check(shop):
    fill(shop)
    drift(shop)

    found = shop.call("verify")

    kinds = {"1": "changed", "2": "changed", "3": "extra", "4": "missing", "9": "missing"}
    assert found.differences == tuple(Difference(*each) for each in kinds.items())
    assert [each.columns for each in found.differences] == [("title",), ("title", "region"), (), (), ()]
    assert (found.changed_columns, found.lagging, found.backlog) == ({"title": 2, "region": 1}, 0, {})
    assert "2 missing from the table, 1 extra, 2 changed (title in 2, region in 1)" in shop.orders.failing()["drift"]


@pytest.mark.parametrize("method", ["repair", "resync"])
@pytest.mark.parametrize(
    "table",
    [
        {},
        {"type": "copy_on_write", "partition_by": "region"},
        {"partition_by": "region", "version": 6},
        {"ordering": [], "merge": "commit_time"},
    ],
    ids=str,
)
def test_a_repair_mends_every_kind_and_later_changes_still_win(shop, method, table):
    shop.orders.configure(verify=SHOP, **table)
    fill(shop)
    drift(shop)
    shop.call("verify")

    repaired = shop.call(method)

    shop.assert_equal()
    assert repaired.summary == "repaired in 1 commit; rows: 2 inserted, 2 updated, 1 deleted"
    assert (repaired.after.is_equal, shop.orders.failing()) == (True, {})
    for id in (1, 2, 3, 4):
        shop.put(id, "later")
    shop.delete(9)
    shop.stream()
    shop.assert_equal()


def test_changes_that_are_on_their_way_are_lag_and_hide_no_drift(shop):
    fill(shop)
    shop.put(1, "second")
    shop.delete(2)
    shop.put(7, "new")
    shop.put(3, "second", untold=True)

    found = shop.call("verify", NoWaiting(shop.send, shop.orders.ingest))

    assert (found.differences, found.lagging, found.backlog) == ((Difference("3", "changed"),), 3, {})


def test_a_row_that_keeps_changing_back_is_not_taken_for_drift(shop):
    def change_back_and_forth():
        shop.put(1, "first")
        shop.stream()
        shop.put(1, "second")

    fill(shop)
    shop.put(1, "second")
    found = shop.call("verify", NoWaiting(change_back_and_forth))
    assert (found.is_equal, found.lagging) == (True, 1)


def test_rows_that_keep_changing_behind_a_dead_connector_have_drifted(shop):
    fill(shop)
    shop.put(1, "second", untold=True)
    found = shop.call("verify", NoWaiting(lambda: shop.put(1, "third", untold=True)))
    assert (found.changed, found.lagging) == (1, 0)


def test_a_repair_keeps_a_mask(shop):
    masked = {"transform": "SELECT * REPLACE (md5(body) AS body) FROM source"}
    shop.orders.configure(verify=SHOP | masked, source=masked)
    fill(shop)
    shop.put(1, "second", body="secret", untold=True)
    assert shop.call("repair").after.is_equal
    assert shop.orders.row(1)["body"] == "5ebe2294ecd0e0f08eab7690d2a6ee69"


def test_input_that_nobody_takes_is_named_and_leaves_the_check_alone(shop):
    fill(shop)
    shop.put(1, "second")
    shop.send()

    found = shop.call("verify", clock := NoWaiting())

    assert (found.changed, found.backlog, shop.orders.failing()) == (1, {"cdc": 1}, {})
    assert "lakewright ingest orders" in found.advice
    assert clock.slept < 60
    assert shop.call("repair").instants == ()
    shop.assert_equal()


def test_the_wait_is_only_for_the_input_that_there_was(shop):
    def take_some_and_fall_behind():
        shop.orders.ingest()
        shop.put(2, "second")
        shop.send()

    fill(shop)
    shop.put(1, "second")
    found = shop.call("verify", NoWaiting(shop.send, take_some_and_fall_behind))
    assert (found.is_equal, found.lagging, found.backlog) == (True, 1, {})


@pytest.mark.parametrize("table", [{}, {"ordering": [], "merge": "commit_time"}], ids=str)
def test_changes_that_commit_during_a_repair_beat_it(shop, monkeypatch, table):
    def overtaken(*arguments):
        shop.put(1, "newer")
        shop.delete(2)
        shop.put(3, "newer")
        shop.put(9, "newer")
        shop.stream()
        return commit(*arguments)

    shop.orders.configure(verify=SHOP, **table)
    fill(shop)
    drift(shop)
    commit = verifying.commit_corrections
    monkeypatch.setattr(verifying, "commit_corrections", overtaken)
    assert shop.call("repair").after.is_equal
    shop.assert_equal()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_after_a_resync_of_a_table_that_lags_its_stream_ends_at_the_databases_rows(shop, monkeypatch, seed):
    def change(untold=False):
        id = chance.randrange(12)
        if chance.random() < 0.3:
            shop.delete(id, untold)
        else:
            shop.put(id, f"t{chance.random()}", region=chance.choice("ab"), untold=untold)

    def busy(work):
        def run(*arguments):
            for _ in range(3):
                change()
            shop.stream(chance.randrange(4))
            return work(*arguments)

        return run

    chance = random.Random(seed)
    shop.orders.configure(verify=SHOP, partition_by="region", type=["merge_on_read", "copy_on_write"][seed % 2])
    fill(shop, 9)
    for untold in [True] * 8 + [False] * 6:
        change(untold)
    monkeypatch.setattr(comparison, "read_both", busy(comparison.read_both))
    monkeypatch.setattr(verifying, "commit_corrections", busy(verifying.commit_corrections))

    assert shop.call("resync").instants
    shop.stream()

    shop.assert_equal()


def test_a_repair_fills_in_a_new_columns_default_and_a_large_value_and_closes_the_gap(shop, db):
    fill(shop, 3)
    shop.put(4, "first", body="large", as_sent={"body": TOAST})
    shop.sql("ALTER TABLE orders ADD COLUMN tier integer DEFAULT 5")
    shop.put(1, "second", as_sent={"tier": 5})
    shop.stream()
    shop.sql("ALTER TABLE orders ADD COLUMN \"Sales Rep\" text DEFAULT 'x'")
    assert list(shop.orders.failing()) == ["log_gaps"]

    assert shop.call("repair").before.changed_columns == {"Sales_Rep": 4, "tier": 3, "body": 1}

    rows = shop.orders.rows("id", "body", "tier", "Sales_Rep", "_lakewright_unavailable")
    assert rows == [(id, "large" if id == 4 else "b", 5, "x", None) for id in (1, 2, 3, 4)]
    assert shop.orders.failing() == {}


def test_a_repair_does_not_delete_most_rows_but_a_resync_does(shop):
    fill(shop)
    shop.sql("DELETE FROM orders WHERE id > 2")
    with pytest.raises(lw.ConfigError, match=r"would delete 4 of the 6 rows .* `lakewright resync orders`"):
        shop.call("repair")
    assert shop.orders.table.scan().count() == 6
    shop.call("resync")
    shop.assert_equal()


def test_a_repair_after_a_truncate_is_not_kept_out(shop, db):
    fill(shop)
    shop.sql("DELETE FROM orders")
    db.send("t", wal(5000, 5000), partition=0)
    shop.orders.ingest()
    shop.put(1, "after", untold=True)
    shop.call("repair")
    shop.assert_equal()


def test_a_large_repair_is_several_commits_and_each_is_in_the_ledger(shop):
    shop.orders.configure(verify=SHOP, memory_budget="1MB")
    fill(shop, 1)
    shop.sql(
        "WITH RECURSIVE n(id) AS (SELECT 2 UNION ALL SELECT id + 1 FROM n WHERE id < 600) "
        "INSERT INTO orders SELECT id, 't', hex(randomblob(500)), 'eu' FROM n"
    )
    instants = shop.call("repair").instants
    shop.assert_equal()
    with Project.open(shop.orders.folder) as project:
        assert [run.instant for run in project.runs("orders")] == [each.requested for each in instants]
    assert len(instants) > 1


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"verify": SHOP, "merge": "partial"}, "its merge rule is partial"),
        ({"verify": SHOP, "source": {"transform": "SELECT * EXCLUDE (body) FROM source"}}, "different transforms"),
        ({"initial_load": SHOP | {"transform": "FROM source WHERE region = 'us'"}}, "different transforms"),
        ({"initial_load": SHOP}, "its initial load has not finished"),
        ({"initial_load": SHOP, "others": {"old": {"files": "old/*", "format": "debezium"}}}, "it has several sources"),
    ],
)
def test_a_table_that_a_repair_could_harm_is_refused(shop, table, cause):
    shop.orders.configure(**table)
    (shop.orders.folder / "old").mkdir()
    fill(shop)
    shop.delete(1, untold=True)
    with pytest.raises(lw.ConfigError, match=cause):
        shop.call("resync")
    assert shop.orders.table.scan().count() == 6


def test_a_row_whose_ordering_value_fell_is_left_and_reported(shop):
    shop.orders.configure(verify=SHOP, ordering="title", columns={"title": "string"})
    fill(shop)
    shop.put(1, "earlier", untold=True)
    shop.put(2, "first", body="other", untold=True)
    repaired = shop.call("repair")
    assert repaired.after.differences == (Difference("1", "changed"),)
    assert list(shop.orders.failing()) == ["drift"]


def test_the_commands_take_the_whole_fleet_and_one_failure_spares_the_others(shop, monkeypatch):
    def run(*arguments, status):
        result = CliRunner().invoke(app, [*arguments, "--project", str(shop.orders.folder)])
        assert result.exit_code == status, result.output
        return result

    monkeypatch.setattr(lw.Clock, "sleep", lambda clock, seconds: None)
    fill(shop)
    drift(shop)
    assert "changed 2 title, region" in " ".join(run("verify", status=1).stdout.split())
    with (shop.orders.folder / "lakewright.yaml").open("a") as file:
        file.write(f"  plain: {{key: id}}\n  absent: {json.dumps({'key': 'id', 'verify': SHOP})}\n")

    reports = json.loads(run("verify", "--repair", "--json", status=1).stdout)["tables"]

    assert [(each["table"], each["equal"]) for each in reports] == [("orders", True), ("absent", False)]
    assert (reports[0]["repair"]["before"]["extra"], "error" in reports[1]) == (1, True)
    shop.delete(5, untold=True)
    assert "rows: 0 inserted, 0 updated, 1 deleted" in run("resync", "orders", status=0).stdout
