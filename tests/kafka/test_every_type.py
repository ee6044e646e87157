"""Every type of PostgreSQL and of MySQL gives one value, whether a load or real Debezium brings it."""

import re
import uuid
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import AdminClient

from lakewright.ingest.verification import verify_table
from tests.kafka.servers import wait_until
from tests.sources.topics import Follower

pytestmark = pytest.mark.kafka

# Debezium sends these, and arrays of them.
WITH_ARRAYS = {
    "boolean": ["t", "f"],
    "smallint": ["-32768"],
    "integer": ["1"],
    "bigint": ["9223372036854775807"],
    "oid": ["4294967295"],
    "real": ["1.1", "NaN", "-Infinity"],
    "double precision": ["0.30000000000000004", "1e-320"],
    "numeric(12,2)": ["-1234.56", "0"],
    "numeric(50,10)": ["1.5", "0"],
    "numeric(3,5)": ["0.0012"],
    "numeric": ["0.1250", "1200", "0.000", "1e-30"],
    "character(4)": ["ab"],
    "character varying(9)": ["ab "],
    "text": ["é😀 \\ 'x'", "", "NULL"],
    '"char"': ["a"],
    "bytea": ["\\x00ff", ""],
    "uuid": ["A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"],
    "json": ['{"a":  1}'],
    "jsonb": ['{"b":1.10, "a":null}', "null"],
    "date": ["2025-03-02", "infinity", "-infinity", "1500-01-01"],
    "timestamp without time zone": ["2025-03-02 07:00:05.123456", "infinity", "-infinity"],
    "timestamp(3)": ["1969-03-02 07:00:05.123", "infinity"],
    "timestamp with time zone": ["2025-03-02 07:00:05.123456+02", "infinity", "-infinity"],
    "time without time zone": ["10:00:00.123456", "24:00:00"],
    "time(3)": ["10:00:00.123"],
    "time with time zone": ["10:00:00.5+02", "00:30+02"],
    "inet": ["10.0.0.1", "10.0.0.0/8", "::1"],
    "cidr": ["10.1/16", "10.0.0.1/32"],
    "macaddr": ["08-00-2b-01-02-03"],
    "macaddr8": ["08-00-2b-01-02-03-04-05"],
    "int4range": ["[1,5)", "empty"],
    "int8range": ["[1,)"],
    "numrange": ["[1.50,2]"],
    "daterange": ["[2025-01-01,2025-02-01]"],
    "tsrange": ["[2025-01-01 10:00,2025-02-01)"],
    "tstzrange": ["[2025-01-01 10:00+02,infinity)"],
    "hstore": ['b=>1, aa=>NULL, "c\\"é"=>"x\ty", z=>2, A=>3', "", ",".join(f"key{n}=>{n}" for n in range(30))],
    "citext": ["Ab"],
    "ltree": ["a.b"],
    "mood": ["glad"],
}
# Debezium sends these, but no arrays of them.
ALONE = {
    "money": ["12.34", "-1234567.89"],
    "numeric(9,2)": ["NaN"],
    "numeric(5,-2)": ["12300"],
    "bit(1)": ["1", "0"],
    "bit(10)": ["1000000011", "0000000000"],
    "bit varying(1)": ["1"],
    "bit varying": ["000", "100000000", "1" * 70],
    "xml": ["<a> b</a>", '<?xml version="1.0" encoding="UTF-8"?><a/>'],
    "timetz": ["24:00:00+00"],
    "date /* far */": ["0044-03-15 BC", "12345-01-01"],
    "timestamp /* far */": ["0044-03-15 10:00 BC", "12345-01-01 10:00"],
    "timestamptz /* far */": ["0044-03-15 10:00+00 BC", "12345-01-01 10:00+00"],
    "interval": ["2 days 3 seconds", "1 year 2 months", "-1 year -2 months 3 days -04:05:06.000007"],
    "point": ["(1.5,-2)", "(NaN,Infinity)", "(1e-300,1e300)"],
    "line": ["{1,2,3}"],
    "lseg": ["[(0,1),(2,3)]"],
    "box": ["(3,4),(1,2)"],
    "path": ["[(0,1),(2,3)]", "((0,1),(2,3),(5,4))"],
    "polygon": ["((0,0),(1,1),(1,0))", "((0,0),(1,1),(1,0),(0,0))"],
    "circle": ["<(1,2),3>"],
    "tsvector": ["a:1 fat:2B cat"],
    "cents": ["1.5"],
    "spot": ["(1,2)"],
    "counts": ["{1,2}", "{}"],
}
# Debezium sends these only under `include.unknown.datatypes`.
UNKNOWN = {
    "name": ["abc"],
    "jsonpath": ["$.a"],
    "tsquery": ["a & b"],
    "pg_lsn": ["16/B374D848"],
    **dict.fromkeys(["pg_snapshot", "txid_snapshot"], ("10:20:10,14",)),
    **dict.fromkeys(["xid", "xid8", "cid"], ("7",)),
    "tid": ["(1,2)"],
    "aclitem": ["postgres=r/postgres"],
    "refcursor": ["a"],
    **{f"{kind}multirange": ["{[1,5),[7,9)}"] for kind in ("int4", "int8", "num")},
    **{f"{kind}multirange": ["{[2025-01-01,2025-02-01)}"] for kind in ("date", "ts", "tstz")},
    **dict.fromkeys(["regproc", "regprocedure", "regoper", "regoperator", "regclass", "regtype"], ("0",)),
    **dict.fromkeys(["regconfig", "regdictionary", "regnamespace", "regrole", "regcollation"], ("0",)),
    "pair": ["(1,a)"],
}
# Only the catalog has columns of these.
INTERNAL = r"pg_(node_tree|ndistinct|dependencies|mcv_list|brin_.*)|gtsvector|(int2|oid)vector"

MYSQL = {
    "boolean": ["1", "0"],
    "tinyint": ["-128"],
    "tinyint unsigned": ["255"],
    "smallint unsigned": ["65535"],
    "mediumint unsigned": ["16777215"],
    "int": ["-1"],
    "int unsigned": ["4294967295"],
    "int(5) zerofill": ["42"],
    "bigint": ["-9223372036854775808"],
    "bigint unsigned": ["7"],
    "float": ["1.1"],
    "float(7,2)": ["1.1"],
    "double": ["0.30000000000000004"],
    "decimal(12,2)": ["-1234.56"],
    "decimal(50,10)": ["1.5"],
    "bit(1)": ["1", "0"],
    "bit(10)": ["515", "0"],
    "bit(64)": ["18446744073709551615"],
    "char(4)": ["'ab '"],
    "varchar(9)": ["'é😀 '", "''", "'NULL'"],
    "varchar(9) charset latin1": ["'é€'"],
    "varchar(9) collate utf8mb4_bin": ["'a'"],
    "text": ["'a'"],
    "binary(4)": ["x'6100'"],
    "varbinary(4)": ["x'00ff'"],
    "blob": ["x'00ff'", "''"],
    "enum('b','a')": ["'a'"],
    "set('b','a')": ["'a,b'", "''"],
    "json": [r"""'{"b": 1.10, "aa": [1, null, "x, y: \\" é"]}'""", "'null'"],
    "year": ["2025"],
    "date": ["'2025-03-02'", "'1500-01-01'", "'0000-00-00'"],
    "datetime": ["'2025-03-02 07:00:05'", "'0000-00-00'"],
    "datetime(6)": ["'2025-03-02 07:00:05.123456'"],
    "timestamp(6) null": ["'2025-03-02 07:00:05.123456'", "'0000-00-00'"],
    "time": ["'-838:59:59'", "'10:00:00'"],
    "time(6)": ["'10:00:00.123456'", "'-00:00:01.5'"],
    "point": ["point(1.5, -2)", "st_geomfromtext('POINT(1 2)', 4326)"],
    "geometry": ["st_geomfromtext('LINESTRING(0 0,1 1)')"],
    "polygon": ["st_geomfromtext('POLYGON((0 0,1 1,1 0,0 0))', 3857)"],
    "vector(2)": ["string_to_vector('[1.5,2]')"],
}
ROWS = 5  # the last is all null


def column_names(types):
    return {kind: re.sub(r"\W+", "_", f"c{number} {kind}")[:40] for number, kind in enumerate(types)}


def create_table(types):
    columns = ", ".join(f"{name} {kind}" for kind, name in column_names(types).items())
    return f"CREATE TABLE orders (id int PRIMARY KEY, {columns})"


def insert(types, first_id):
    rows = (
        [str(first_id + n), *(each[n] if n < len(each) else "NULL" for each in types.values())] for n in range(ROWS)
    )
    return "INSERT INTO orders VALUES " + ", ".join(f"({', '.join(row)})" for row in rows)


def wait_for_topic(broker, topic):
    admin = AdminClient({"bootstrap.servers": broker.address})
    wait_until(lambda: topic in admin.list_topics().topics, "the table's topic")


def follower(folder, broker, topic, **settings):
    folder.mkdir()
    wait_for_topic(broker, topic)
    orders = Follower(folder, SimpleNamespace(name=topic, address=broker.address))
    orders.configure(**settings)
    return orders


def catch_up(orders):
    wait_until(lambda: orders.ingest() and len(orders.rows("id")) + len(orders.quarantined()) >= 2 * ROWS, "rows", 60)
    assert [row.reason for row in orders.quarantined()] == []


def values(orders, first_id, as_text=()):
    """Arrow prints what Python cannot hold or compare, such as the year 12345 and NaN."""
    rows = orders.table.scan(where=f"id >= {first_id}").to_arrow().sort_by("id").combine_chunks()
    columns = {name: rows[name].cast("string") if name in as_text else rows[name] for name in rows.column_names}
    return {name: (each.type, each.to_string(window=99)) for name, each in columns.items() if name[0] == "c"}


def compare(tmp_path, broker, topic, url, first_id=0, sent_as_bytes=()):
    database = {"database": {"url": url, "table": "orders"}}
    streamed = follower(tmp_path / "streamed", broker, topic, verify=database)
    loaded = follower(tmp_path / "loaded", broker, topic, initial_load=database)
    catch_up(streamed)
    loaded.load()
    from_the_load, from_the_stream = values(loaded, first_id), values(streamed, first_id, sent_as_bytes)

    assert {name: each for name, each in from_the_stream.items() if each != from_the_load[name]} == {}
    assert (list(from_the_stream), verify_table(streamed.config).differences) == (list(from_the_load), ())
    assert loaded.ingest()
    assert (values(loaded, first_id), verify_table(loaded.config).differences) == (from_the_load, ())
    assert loaded.quarantined() == []


def literals(types):
    return {kind: [f"$${text}$$" for text in texts] for kind, texts in types.items()}


def test_the_lists_have_every_built_in_type_of_postgresql(postgres):
    found = postgres.run(
        "SELECT format_type(oid, NULL) FROM pg_type "
        "WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype IN ('b', 'r', 'm') AND typname !~ '^_'"
    )
    listed = {kind.partition("(")[0] for kind in (*WITH_ARRAYS, *ALONE, *UNKNOWN)}
    assert [kind for (kind,) in found if kind not in listed and not re.fullmatch(INTERNAL, kind)] == []


def test_every_type_of_postgresql_has_one_spelling(tmp_path, broker, connect, postgres):
    types, prefix = literals(WITH_ARRAYS | ALONE | UNKNOWN), f"db{uuid.uuid4().hex[:8]}"
    for kind, texts in literals(WITH_ARRAYS).items():
        elements = [*texts, *["NULL"] * (kind != "mood")]  # Debezium fails on a null among enums
        types[f"{kind}[]"] = [f"ARRAY[{', '.join(elements)}]::{kind}[]", "'{}'"]
    postgres.run(
        *(f"CREATE EXTENSION {name}" for name in ("hstore", "citext", "ltree")),
        "CREATE TYPE mood AS ENUM ('glad'); CREATE TYPE pair AS (a int, b text)",
        "CREATE DOMAIN cents AS numeric(12,2); CREATE DOMAIN spot AS point; CREATE DOMAIN counts AS int[]",
        create_table(types),
        insert(types | {"refcursor": []}, 0),  # a snapshot would open that cursor
    )
    connect.follow(postgres, prefix, {"include.unknown.datatypes": "true", "topic.creation.default.partitions": 1})
    postgres.run(insert(types, 100))

    unknown = [name for kind, name in column_names(types).items() if kind in UNKNOWN and kind != "name"]
    compare(tmp_path, broker, f"{prefix}.public.orders", postgres.url, sent_as_bytes=unknown)


def test_every_type_of_mysql_has_one_spelling(tmp_path, broker, connect, mysql):
    prefix = f"db{uuid.uuid4().hex[:8]}"
    mysql.run("SET sql_mode = ''", create_table(MYSQL), insert(MYSQL, 0))
    connect.follow_mysql(mysql, prefix, {"topic.creation.default.partitions": 1})
    wait_for_topic(broker, f"{prefix}.shop.orders")  # the snapshot has been read
    mysql.run("SET sql_mode = ''", insert(MYSQL, 100))

    # Debezium's own snapshot leaves the spaces in JSON, which `verify` passes over.
    compare(tmp_path, broker, f"{prefix}.shop.orders", mysql.url, first_id=100)
