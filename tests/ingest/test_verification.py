import json

import pytest
from typer.testing import CliRunner

from lakewright.cli.main import app
from lakewright.ingest.verification import Difference, verify_table
from tests.ingest.test_database_load import SqliteDatabase, configure


@pytest.fixture
def sqlite(shop):
    database = SqliteDatabase(shop.folder / "shop.db")
    database.run("CREATE TABLE orders (id integer, n integer, card text)")
    configure(shop, database.url)
    return database


def verify(shop, *options):
    result = CliRunner().invoke(app, ["verify", "orders", "--project", str(shop.folder), *options])
    assert result.exit_code == 1, result.output
    return result.output


@pytest.mark.parametrize("n", ["1", "value"], ids=["equal rows", "different rows"])
def test_a_key_that_the_database_repeats_is_a_difference(shop, sqlite, n):
    sqlite.run(f"INSERT INTO orders SELECT 7, {n}, 'a' FROM json_each('{list(range(100))}')")
    shop.load()

    found = verify_table(shop.config)

    assert (found.is_equal, found.source_rows, found.table_rows, found.repeated) == (False, 100, 1, 1)
    assert found.differences == (Difference("7", "repeated", "the database has 100, the table 1"),)


@pytest.mark.parametrize(
    "transform", [None, "SELECT * EXCLUDE (card) FROM source", "SELECT id + 0 AS id, n FROM source;"]
)
def test_a_row_that_cannot_be_stored_is_missing_with_its_reason_and_without_its_values(shop, sqlite, transform):
    sqlite.run("INSERT INTO orders VALUES (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')")
    configure(shop, sqlite.url, load={"transform": transform})
    shop.load()
    sqlite.run(
        "UPDATE orders SET n = 'hush', card = '4111' WHERE id = 2",
        "INSERT INTO orders VALUES (4, 'hush', '4111'), (NULL, 5, '4111'), (NULL, 6, '4111')",
    )

    found = verify_table(shop.config)

    assert (found.source_rows, found.table_rows) == (6, 3)
    assert (found.missing, found.extra, found.changed, found.unstorable) == (4, 0, 0, 4)
    assert [(each.key, each.kind) for each in found.differences] == [(key, "missing") for key in ("", "", "2", "4")]
    assert "'id' is null" in found.differences[0].reason
    assert "column 'n'" in found.differences[2].reason
    assert not any(value in repr(found) for value in ("hush", "4111"))


def test_the_command_prints_each_reason(shop, sqlite):
    sqlite.run("INSERT INTO orders VALUES (1, 1, 'a'), (1, 1, 'a'), (2, 2, 'b')")
    shop.load()
    sqlite.run("UPDATE orders SET n = 'hush' WHERE id = 2")

    printed = " ".join(verify(shop).split())

    assert "repeated 1 the database has 2, the table 1 missing 2 it cannot be stored: column 'n'" in printed
    assert "1 missing from the table, 0 extra, 0 changed, 1 repeated; the database has 3 rows, the table 2" in printed
    assert json.loads(verify(shop, "--json"))["repeated"] == 1


def test_values_that_two_rows_or_two_columns_have_swapped_differ(shop, sqlite):
    sqlite.run("INSERT INTO orders VALUES (1, 10, 'a'), (2, 20, 'a'), (3, NULL, ''), (4, 5, 'a'), (5, 4, 'a')")
    shop.load()
    sqlite.run("UPDATE orders SET n = 30 - n WHERE id < 3", "UPDATE orders SET n = 0, card = NULL WHERE id = 3")

    assert verify_table(shop.config).differences == tuple(Difference(key, "changed") for key in "123")


def test_a_table_that_follows_dms_is_repaired_and_goes_on(shop, sqlite):
    sqlite.run("INSERT INTO orders VALUES (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')")
    configure(shop, sqlite.url, sources={"dms": {"files": "dms", "format": "dms"}}, source_delay="1s")
    shop.load()
    shop.put("dms/20260301-090005123.csv", "Op,id,n,card\nU,1,10,a\nD,2,,\nI,4,4,d\n")
    shop.ingest()

    result = CliRunner().invoke(app, ["verify", "--repair", "--project", str(shop.folder)])

    assert "rows: 1 inserted, 1 updated, 1 deleted" in result.output
    shop.put("dms/20260301-090105123.csv", "Op,id,n,card\nU,2,20,b\nI,4,40,d\n")
    shop.ingest()
    assert [row[:2] for row in shop.rows()] == [(1, 1), (2, 20), (3, 3), (4, 40)]


def test_a_repair_deletes_nothing_while_a_bad_rows_key_cannot_be_told(shop, sqlite):
    sqlite.run("INSERT INTO orders VALUES (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')")
    configure(shop, sqlite.url, load={"transform": "SELECT id + 0 AS id, n FROM source WHERE n > 0"}, sources={})
    shop.load()
    sqlite.run("UPDATE orders SET n = 'bad' WHERE id = 2")
    assert "it deletes nothing" in verify(shop, "--repair")
    assert shop.column("id") == [1, 2, 3]
