import re

import pytest

from lakewright.errors import ConfigError
from lakewright.ingest.verification import Difference, verify_table
from tests.ingest.test_database_load import configure

pytestmark = pytest.mark.mysql


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("varchar(9)", "elt(n, 'a', 'B', '_c', 'é', 'Z\\\\', 'z''', '%s', 'A')"),
        ("binary(4)", "unhex(hex(n * 30))"),
        ("float", "n / 10"),
        ("decimal(30,0)", "pow(10, 25) + n"),
        ("enum('h','g','f','e','d','c','b','a')", "n"),
        ("time", "sec_to_time(n * 40000)"),
        ("datetime(6)", "'2025-03-02' + INTERVAL n MICROSECOND"),
    ],
)
def test_chunks_hold_every_row_whatever_the_primary_key_is(shop, mysql, kind, value):
    numbers = " UNION ".join(f"SELECT {number} AS n" for number in range(1, 9))
    mysql.run(
        f"CREATE TABLE orders (id int, k {kind}, PRIMARY KEY (k, id))",
        f"INSERT INTO orders SELECT n, {value} FROM ({numbers}) t",
    )
    configure(shop, mysql.url.replace("+pymysql", ""))

    assert len(shop.load()) > 1

    assert (shop.column("id"), verify_table(shop.config).is_equal) == (list(range(1, 9)), True)
    mysql.run("DELETE FROM orders WHERE id = 2")
    assert verify_table(shop.config).differences == (Difference("2", "extra"),)


def test_the_settings_of_the_server_change_no_row(shop, mysql):
    mysql.run(
        "CREATE TABLE orders (id int PRIMARY KEY, at timestamp, code char(4), `a``%s b` text)",
        "SET time_zone = '+00:00'",
        "INSERT INTO orders VALUES (1, '2025-03-02 07:00', 'a', 'é😀'), (2, NULL, NULL, NULL)",
    )
    configure(shop, f"{mysql.url}?charset=latin1")
    mysql.run("SET GLOBAL sql_select_limit = 1, GLOBAL sql_mode = 'ANSI,PAD_CHAR_TO_FULL_LENGTH'")
    mysql.run("SET GLOBAL time_zone = '+05:30'")
    try:
        shop.load()
    finally:
        mysql.run("SET GLOBAL sql_select_limit = DEFAULT, GLOBAL time_zone = DEFAULT, GLOBAL sql_mode = DEFAULT")

    first, second = shop.rows()
    assert (first[1].isoformat(), *first[2:]) == ("2025-03-02T07:00:00+00:00", "a", "é😀")
    assert second == (2, None, None, None)


def test_a_right_to_only_some_columns_stops_a_load(shop, mysql):
    mysql.run(
        "CREATE TABLE orders (id int PRIMARY KEY, v text)",
        "INSERT INTO orders VALUES (1, 'a')",
        "CREATE USER reader IDENTIFIED BY 'dummy'",
        "GRANT SELECT (id) ON orders TO reader",
    )
    configure(shop, mysql.url.replace("root@", "reader:dummy@"))
    with pytest.raises(ConfigError, match="may not read every column") as raised:
        shop.load()

    mysql.run(re.search(r"Run (.*) the user\.", str(raised.value))[1] + " reader")
    shop.load()
    assert shop.rows() == [(1, "a")]


def test_a_missing_table_is_named(shop, mysql):
    mysql.run("CREATE TABLE other (id int)")
    configure(shop, mysql.url)
    with pytest.raises(ConfigError, match="has no table 'orders'"):
        shop.load()
