import sqlite3
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from lakewright.config.column_types import type_name
from lakewright.errors import ConfigError, StorageError
from lakewright.ingest.loop import load_chunks, load_table
from lakewright.ingest.quarantine.replay import replay_quarantine
from lakewright.ingest.sink import TableSink
from lakewright.ingest.verification import Difference, verify_table


class SqliteDatabase:
    def __init__(self, path):
        self.path, self.url = path, f"sqlite:///{path}"

    def run(self, *statements):
        with closing(sqlite3.connect(self.path)) as connection, connection:
            for statement in statements:
                connection.execute(statement)


@pytest.fixture
def sqlite(tmp_path):
    return SqliteDatabase(tmp_path / "shop.db")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def database(request):
    return request.getfixturevalue(request.param)


def configure(shop, url, table="orders", load=None, **settings):
    initial_load = {"database": {"url": url, "table": table, "chunk_rows": 3}, **(load or {})}
    shop.configure(**{"ordering": None, "initial_load": initial_load, **settings})


def orders(shop, database, count=8, **settings):
    rows = ", ".join(f"({number * 1000}, 'old')" for number in range(1, count + 1))
    database.run("CREATE TABLE orders (id bigint PRIMARY KEY, v text)", f"INSERT INTO orders VALUES {rows}")
    configure(shop, database.url, **settings)


def test_a_load_resumes_with_the_same_chunks_whatever_was_inserted_since(shop, database):
    orders(shop, database)
    chunks = ["chunk-00001", "chunk-00002", "chunk-00003"]
    assert load_chunks(shop.config) == chunks
    with closing(load_table(TableSink(shop.config), chunks[1:])) as batches:
        assert next(batches).lag == 2
    assert shop.column("id") == [4000, 5000, 6000]

    database.run("INSERT INTO orders VALUES (-1, 'a'), (1, 'b'), (2, 'c'), (99999, 'd')")
    assert load_chunks(shop.config) == chunks
    assert shop.load() == [("chunk-00001",), ("chunk-00003",)]
    assert shop.load() == shop.load(["chunk-00002", "chunk-00004"]) == []
    assert sum(each.summary.rows_inserted for each in shop.table.history(summaries=True)) == 12
    assert verify_table(shop.config).is_equal


def test_changes_between_chunks_are_neither_overwritten_nor_revived(shop, sqlite):
    orders(shop, sqlite, count=6, sources={"dms": {"files": "dms", "format": "dms"}})
    shop.load(["chunk-00001"])
    shop.put("dms/1.csv", "Op,id,v\nU,1000,new\nD,2000,\nU,4000,new\nD,5000,\n")
    shop.ingest()
    shop.load()
    assert [row[:2] for row in shop.rows()] == [(1000, "new"), (3000, "old"), (4000, "new"), (6000, "old")]


def test_names_never_become_sql(shop, database):
    table, column = 'o"; DROP TABLE other; --%s:x', 'V "x"); --'
    quoted = ['"' + name.replace('"', '""') + '"' for name in (table, column)]
    database.run(
        f"CREATE TABLE {quoted[0]} (id text, {quoted[1]} text, PRIMARY KEY ({quoted[1]}, id))",
        f"INSERT INTO {quoted[0]} VALUES ('a', 'x'), ('b', 'x'), ('c''', 'x'), ('d', 'x'), ('e', 'a')",
    )
    configure(shop, database.url, table)
    assert len(shop.load()) == 2
    assert shop.rows() == [("a", "x"), ("b", "x"), ("c'", "x"), ("d", "x"), ("e", "a")]
    assert verify_table(shop.config).is_equal


def test_verify_lists_the_keys_that_differ(shop, database):
    orders(shop, database, load={"transform": "SELECT id, upper(v) AS v FROM source"})
    database.run("UPDATE orders SET v = NULL WHERE id = 3000")
    shop.load()
    assert verify_table(shop.config).is_equal

    database.run(
        "DELETE FROM orders WHERE id = 1000",
        "UPDATE orders SET v = 'new' WHERE id = 2000",
        "UPDATE orders SET v = 'null' WHERE id = 3000",
        "INSERT INTO orders VALUES (7, 'new')",
    )
    found = verify_table(shop.config, limit=3)
    assert (found.is_equal, found.missing, found.extra, found.changed) == (False, 1, 1, 2)
    assert found.differences == (Difference("7", "missing"), Difference("1000", "extra"), Difference("2000", "changed"))


def test_verify_sees_a_column_that_the_table_never_got(shop, sqlite):
    orders(shop, sqlite)
    shop.load()
    sqlite.run("ALTER TABLE orders ADD COLUMN tier integer")
    assert verify_table(shop.config).is_equal
    sqlite.run("UPDATE orders SET tier = 1 WHERE id = 2000")
    assert verify_table(shop.config).differences == (Difference("2000", "changed"),)


def test_sqlite_values_that_defy_their_column_are_set_aside(shop, sqlite):
    sqlite.run(
        "CREATE TABLE orders (id integer, n bigint, price decimal(5,2), at datetime, paid boolean, x real, b blob)",
        "INSERT INTO orders VALUES (1, 9007199254740993, 12.5, '2026-03-01 10:00:00', 1, 0.1 + 0.2, x'00ff')",
        "INSERT INTO orders (id, n) VALUES (2, 1.5), (3, NULL), (4, '?'), (5, 1), (6, 1), (NULL, 1)",
    )
    configure(shop, sqlite.url, load={"max_bad_share": 0.5})
    shop.load()
    at = datetime.fromisoformat("2026-03-01 10:00")
    assert shop.rows()[0] == (1, 9007199254740993, Decimal("12.50"), at, True, 0.1 + 0.2, b"\0\xff")
    assert (shop.column("id"), len(shop.quarantined())) == ([1, 3, 5, 6], 3)
    assert verify_table(shop.config).unstorable == 3

    configure(shop, sqlite.url, load={"null_values": ["?"]})
    replay_quarantine(shop.config)
    assert shop.column("id") == [1, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("url", "error", "message"),
    [
        ("postgresql://ann:hunter2@127.0.0.1:1/shop", StorageError, "127.0.0.1:1/shop cannot be read"),
        ("postgresql://ann:hunter2@x@127.0.0.1:1/shop", ConfigError, "%40"),
        ("nosuch://ann:hunter2@127.0.0.1:1/shop", ConfigError, "cannot use `url`"),
        ("sqlite:///missing.db", ConfigError, "no SQLite file"),
    ],
)
def test_a_database_that_cannot_be_reached_is_named_without_its_password(shop, url, error, message):
    configure(shop, url)
    with pytest.raises(error, match=message) as raised:
        shop.load()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + repr(shop.config)


def test_a_missing_table_is_named(shop, database):
    database.run("CREATE TABLE other (id int)")
    configure(shop, database.url)
    with pytest.raises(ConfigError, match="has no table 'orders'"):
        shop.load()


@pytest.mark.postgres
def test_postgresql_types_are_those_of_its_change_stream(shop, postgres):
    at = datetime(2025, 3, 2, 7, 0, 5, 123456, UTC)
    cases = [
        ("smallint", "1", "int32", 1),
        ("bigint", "1", "int64", 1),
        ("real", "0.5", "float32", 0.5),
        ("double precision", "0.30000000000000004", "float64", 0.30000000000000004),
        ("numeric(12,2)", "1234.56", "decimal(12,2)", Decimal("1234.56")),
        ("numeric(12,2)", "NaN", "decimal(12,2)", None),
        ("numeric", "100.1250", "string", "100.125"),
        ("numeric", "100", "string", "100"),
        ("money", "1234.5", "decimal(38,2)", Decimal("1234.50")),
        ("date", "infinity", "date", date.max),
        ("timestamp", "2025-03-02 07:00:05.123456", "timestamp_ntz", at.replace(tzinfo=None)),
        ("timestamptz", "2025-03-02 12:30:05.123456+05:30", "timestamp", at),
        ("timestamptz", "-infinity", "timestamp", datetime.min.replace(tzinfo=UTC)),
        ("time", "00:00:01.5", "int64", 1_500_000),
        ("timetz", "09:00+02", "string", "07:00:00Z"),
        ("interval", "1 year 1 month 1 second", "int64", (13 * 2_629_800 + 1) * 10**6),
        ("char(3)", "a", "string", "a  "),
        ("text", "NA", "string", "NA"),
        ("mood", "glad", "string", "glad"),
        ("jsonb", '{"b":1.10, "a": null}', "string", '{"a": null, "b": 1.10}'),
        ("bytea", "\\x00ff", "binary", b"\0\xff"),
        ("boolean", "t", "boolean", True),
        ("int[]", "{1,NULL}", "list<int32>", [1, None]),
        ("text[]", "{a,NULL}", "list<string>", ["a", None]),
        ("date[]", "{2025-03-02}", "list<date>", [at.date()]),
    ]
    columns = ", ".join(f"c{number} {case[0]}" for number, case in enumerate(cases))
    values = ", ".join(f"'{case[1]}'" for case in cases)
    postgres.run(
        "CREATE TYPE mood AS ENUM ('glad')",
        f"CREATE TABLE orders (id uuid, day date, {columns}, PRIMARY KEY (day, id))",
        f"INSERT INTO orders SELECT gen_random_uuid(), '2025-03-02', {values} FROM generate_series(1, 7)",
        "INSERT INTO orders VALUES ('ffffffff-ffff-ffff-ffff-ffffffffffff', '2025-03-02')",
    )
    configure(shop, postgres.url)
    assert len(shop.load()) == 3
    assert [type_name(kind) for kind in shop.table.schema.types[2:]] == [case[2] for case in cases]
    assert [row[2:] for row in shop.rows()] == [tuple(case[3] for case in cases)] * 7 + [(None,) * len(cases)]
    assert verify_table(shop.config).is_equal


def test_two_runs_that_load_the_same_chunks_take_each_once(shop, sqlite):
    orders(shop, sqlite)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(shop.load, [None, None])
    assert sorted(first + second) == [("chunk-00001",), ("chunk-00002",), ("chunk-00003",)]
    assert verify_table(shop.config).is_equal
