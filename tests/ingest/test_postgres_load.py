"""A load from PostgreSQL reads exactly the rows that the log will carry, or stops with a remedy that works."""

import re
import threading
import traceback
import uuid
from datetime import date
from decimal import Decimal

import pytest

from lakewright.errors import ConfigError, LakewrightError, StorageError
from lakewright.ingest.verification import Difference, verify_table
from tests.ingest.test_database_load import configure

pytestmark = pytest.mark.postgres

ORDERS = ("CREATE TABLE orders (id int PRIMARY KEY, v text)", "INSERT INTO orders VALUES (1, 'a'), (2, 'b'), (3, 'c')")


@pytest.fixture
def reader(postgres):
    """The name and the URL of a role that has no rights yet."""
    name = f"reader_{uuid.uuid4().hex[:8]}"
    postgres.run(f"CREATE ROLE {name} LOGIN")
    return name, postgres.url.replace("postgres@", f"{name}@")


def following(*tables):
    """A load never asks the broker."""
    kafka = {name: {"bootstrap_servers": "127.0.0.1:1", "topic": f"shop.public.{name}"} for name in tables}
    return {name: {"kafka": settings, "format": "debezium"} for name, settings in kafka.items()}


def stop_and_remedy(shop, postgres, cause):
    with pytest.raises(ConfigError, match=f"Table 'orders'.*{cause}") as raised:
        shop.load()
    postgres.run(re.search(r"Run (.*?)(, or |\. |\.$)", str(raised.value))[1])
    shop.load()


@pytest.mark.parametrize("through_a_view", [False, True])
def test_row_level_security_stops_a_load_and_verify(shop, postgres, reader, through_a_view):
    role, url = reader
    postgres.run(
        *ORDERS,
        "ALTER TABLE orders ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY first ON orders USING (id = 1)",
        "CREATE VIEW seen WITH (security_invoker) AS SELECT * FROM orders",
        f"GRANT SELECT ON orders, seen TO {role}",
    )
    configure(shop, url, "seen" if through_a_view else "orders")

    stop_and_remedy(shop, postgres, "row-level security hides rows")

    assert (shop.column("id"), verify_table(shop.config).is_equal) == ([1, 2, 3], True)
    postgres.run(f"ALTER ROLE {role} NOBYPASSRLS")
    with pytest.raises(ConfigError, match="row-level security"):
        verify_table(shop.config)


def test_a_right_to_only_some_columns_stops_a_load(shop, postgres, reader):
    postgres.run(*ORDERS, f"GRANT SELECT (id) ON orders TO {reader[0]}")
    configure(shop, reader[1])

    stop_and_remedy(shop, postgres, "may not read every column")

    assert shop.column("v") == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("followed", "ids"), [((), [1, 2, 3]), (("orders",), [1, 2, 3]), (("orders", "old"), [1, 2, 3, 4])]
)
def test_a_child_is_read_only_if_its_topic_is_followed(shop, postgres, caplog, followed, ids):
    postgres.run(*ORDERS)
    for id, child in enumerate(("old", "older"), 4):
        postgres.run(f"CREATE TABLE {child} () INHERITS (orders)", f"INSERT INTO {child} VALUES ({id}, 'd')")
    configure(shop, postgres.url, sources=following(*followed))

    shop.load()

    assert (shop.column("id"), verify_table(shop.config).is_equal) == (ids, True)
    assert "is inherited by" in caplog.text


def test_a_parent_whose_rows_are_all_its_childrens_stops_and_a_view_reads_them(shop, postgres):
    postgres.run(ORDERS[0], "CREATE TABLE old () INHERITS (orders)", "INSERT INTO old VALUES (4, 'd')")
    configure(shop, postgres.url)
    with pytest.raises(ConfigError, match="a view of") as raised:
        shop.load()

    postgres.run("CREATE VIEW family AS " + re.search(r"a view of (.*)\.$", str(raised.value))[1])
    configure(shop, postgres.url, "family")
    shop.load()
    assert shop.rows() == [(4, "d")]


def test_a_partitioned_table_is_read_whole_and_must_be_published_under_its_own_name(shop, postgres):
    postgres.run(
        f"{ORDERS[0]} PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF orders FOR VALUES FROM (0) TO (3)",
        "CREATE UNLOGGED TABLE high PARTITION OF orders DEFAULT",
        ORDERS[1],
        "CREATE PUBLICATION dbz_publication FOR ALL TABLES",
    )
    configure(shop, postgres.url, sources=following("orders"))
    with pytest.raises(ConfigError, match=r'Run ALTER TABLE "public"."high" SET LOGGED'):
        shop.load()
    postgres.run('ALTER TABLE "public"."high" SET LOGGED')

    stop_and_remedy(shop, postgres, "under the names of its partitions")

    assert (shop.column("id"), verify_table(shop.config).is_equal) == ([1, 2, 3], True)


@pytest.mark.parametrize("limit", ["WHERE (id > 1)", "WITH (publish = 'insert')"])
def test_a_publication_that_leaves_changes_out_stops_a_load(shop, postgres, limit):
    postgres.run(*ORDERS, f"CREATE PUBLICATION some_rows FOR TABLE orders {limit}")
    configure(shop, postgres.url, sources=following("orders"))
    with pytest.raises(ConfigError, match="loaded rows would go stale"):
        shop.load()

    postgres.run("CREATE PUBLICATION all_rows FOR TABLE orders")
    shop.load()
    assert shop.column("id") == [1, 2, 3]


def test_the_settings_of_a_role_change_no_value(shop, postgres, reader):
    postgres.run(
        "CREATE TABLE orders (id date PRIMARY KEY, period tstzrange, span interval, blob bytea, x float8, v text)",
        "INSERT INTO orders SELECT date '2025-03-01' + n, '[2025-03-01 10:00Z,)', '1 day', '\\xff', 0.1::float8 + 0.2, "
        "'é😀' FROM generate_series(0, 6) n",
        f"GRANT SELECT ON orders TO {reader[0]}",
    )
    settings = ("TimeZone = 'Asia/Kolkata'", "DateStyle = 'SQL, DMY'", "IntervalStyle = iso_8601")
    settings += ("bytea_output = escape", "extra_float_digits = -5", "client_encoding = LATIN1")
    postgres.run(*(f"ALTER ROLE {reader[0]} SET {each}" for each in (*settings, "standard_conforming_strings = off")))
    configure(shop, reader[1], load={"columns": dict.fromkeys(["span", "blob", "x"], "string")})

    shop.load()

    row = ('["2025-03-01 10:00:00+00",)', "1 day", "\\xff", "0.30000000000000004", "é😀")
    assert shop.rows() == [(date(2025, 3, day), *row) for day in range(1, 8)]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ('text COLLATE "und-x-icu"', "(ARRAY['a', 'B', '_c', 'é', 'Z\\', 'z''', ':x %s', 'A'])[n]"),
        ("char(3)", "chr(96 + n)"),
        ("real", "n / 10.0"),
        ("bytea", "int4send(n * 40)"),
        ("interval", "n * interval '1 month 1 day'"),
        ("timestamp", "CASE WHEN n < 4 THEN timestamp '0044-03-15 BC' + n * interval '1 day' ELSE 'infinity' END"),
        ("int[]", "ARRAY[n]"),
        ("boolean", "n > 4"),
    ],
)
def test_chunks_hold_every_row_once_whatever_the_primary_key_is(shop, postgres, kind, value):
    postgres.run(
        f"CREATE TABLE orders (id int, k {kind}, PRIMARY KEY (k, id))",
        f"INSERT INTO orders SELECT n, {value} FROM generate_series(1, 8) n",
    )
    configure(shop, postgres.url)

    assert len(shop.load()) == 3

    commits = [each.summary for each in shop.table.history(summaries=True)]
    assert sum(each.rows_inserted + each.rows_updated for each in commits) == 8
    assert (shop.column("id"), verify_table(shop.config).is_equal) == (list(range(1, 9)), True)


def test_an_array_of_two_dimensions_is_never_flattened(shop, postgres):
    postgres.run("CREATE TABLE orders (id int PRIMARY KEY, v int[])", "INSERT INTO orders VALUES (1, '{1}'), (2, '{}')")
    postgres.run("INSERT INTO orders VALUES (3, '{{1},{2}}')")
    configure(shop, postgres.url)
    shop.load()
    assert (shop.rows(), len(shop.quarantined())) == ([(1, [1]), (2, [])], 1)

    postgres.run("UPDATE orders SET v = '{{1}}' WHERE id = 1", "UPDATE orders SET v = '{NULL}' WHERE id = 2")
    found = verify_table(shop.config).differences
    assert [(each.key, each.kind) for each in found] == [("1", "missing"), ("2", "changed"), ("3", "missing")]
    assert "more than one dimension" in found[0].reason

    configure(shop, postgres.url, load={"columns": {"v": "string"}}, path="as_text")
    shop.load()
    assert shop.column("v") == ["{{1}}", "{NULL}", "{{1},{2}}"]


def test_a_table_keeps_the_types_that_it_has_for_a_column(shop, postgres):
    """Release 0.1.0 stored a point as text."""
    postgres.run(
        "CREATE TABLE orders (id int PRIMARY KEY, p point, price numeric(5,2), day date, cost numeric(5,2))",
        "INSERT INTO orders VALUES (1, '(1,2)', 1.1, '2025-03-02', 1.5)",
    )
    configure(shop, postgres.url, columns={"p": "string", "price": "double", "day": "string", "cost": "decimal(3,1)"})
    shop.load()
    configure(shop, postgres.url)

    assert shop.table.scan().to_arrow().to_pylist() == [
        {"id": 1, "p": "(1,2)", "price": 1.1, "day": "2025-03-02", "cost": Decimal("1.5")}
    ]
    assert verify_table(shop.config).is_equal
    postgres.run("UPDATE orders SET p = '(2,1)'")
    assert verify_table(shop.config).differences == (Difference("1", "changed"),)


@pytest.mark.parametrize("good_rows", [0, 100_000])
def test_a_query_that_fails_on_a_value_takes_nothing_and_quotes_nothing(shop, postgres, good_rows):
    value = f"(CASE WHEN n > {good_rows} THEN 'hush' ELSE n::text END)::int"
    postgres.run(f"CREATE VIEW orders AS SELECT n AS id, {value} AS v FROM generate_series(1, {good_rows + 1}) n")
    configure(shop, postgres.url, load={"database": {"url": postgres.url, "table": "orders"}})

    with pytest.raises(LakewrightError) as raised:
        shop.load()

    assert "hush" not in "".join(traceback.format_exception(raised.value))
    assert not any(shop.folder.rglob("*.parquet"))


def test_a_connection_that_is_lost_among_the_rows_is_not_their_end(shop, postgres):
    dying = "CASE WHEN n = 100000 THEN pg_terminate_backend(pg_backend_pid()) END"
    postgres.run(f"CREATE VIEW orders AS SELECT 1 AS k, n, {dying} AS v FROM generate_series(1, 200000) n")
    configure(shop, postgres.url, load={"transform": "SELECT n AS id FROM source"})

    with pytest.raises(StorageError, match="broke off"):
        shop.load()

    assert not any(shop.folder.rglob("*.parquet"))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lakewright_")]


def test_a_bad_row_with_a_year_that_python_lacks_is_quarantined(shop, postgres):
    postgres.run(
        "CREATE TABLE orders (id int, day date, days date[])",
        "INSERT INTO orders VALUES (1, NULL, NULL), (2, NULL, NULL), (NULL, '12345-01-01', '{12345-01-01}')",
    )
    configure(shop, postgres.url)
    shop.load()

    assert shop.rows() == [(1, None, None), (2, None, None)]
    assert [b"12345-01-01" in raw for _, raw in shop.quarantined()] == [True]
