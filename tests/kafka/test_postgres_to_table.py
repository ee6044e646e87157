"""Real PostgreSQL, through real Debezium and Kafka, into a table that `lakewright verify` finds equal."""

import json
import random
import signal
import subprocess
import sys
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pyarrow as pa
import pytest
from confluent_kafka.admin import AdminClient

from lakewright.errors import DataError
from lakewright.ingest.verification import verify_table
from tests.kafka.servers import wait_until
from tests.sources.topics import Follower

pytestmark = pytest.mark.kafka

LAKEWRIGHT = Path(sys.executable).with_name("lakewright")
# Too random to be compressed, so PostgreSQL keeps it out of line, and out of the log while it does not change.
LARGE = "(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, 200))"


@pytest.fixture
def follow(tmp_path, broker, connect, postgres):
    """Starts a connector, and gives a project that follows the table `orders`, which must have a row."""

    def start(connector=None, load=False, **settings):
        prefix = f"db{uuid.uuid4().hex[:8]}"
        connect.follow(postgres, prefix, connector)
        topic = SimpleNamespace(name=f"{prefix}.public.orders", address=broker.address)
        admin = AdminClient({"bootstrap.servers": broker.address})
        wait_until(lambda: topic.name in admin.list_topics().topics, "the table's topic")
        (tmp_path / prefix).mkdir()
        orders, database = Follower(tmp_path / prefix, topic), {"database": {"url": postgres.url, "table": "orders"}}
        orders.configure(**{"initial_load" if load else "verify": database}, **settings)
        return orders

    return start


def catch_up(orders, postgres):
    """Ingest until a row that was written last has come. Its partition may be ahead of others, so go on a little."""
    [(last,)] = postgres.run("INSERT INTO orders (id) SELECT greatest(max(id), 9000) + 1 FROM orders RETURNING id")
    wait_until(lambda: orders.ingest() and (last,) in orders.rows("id"), "the last row", 90)
    time.sleep(0.5)
    orders.ingest()


def differences(orders):
    return list(verify_table(orders.config).differences)


class Shop(threading.Thread):
    """Changes the database at random until it is told to stop."""

    def __init__(self, postgres, seed):
        super().__init__()
        self.postgres, self.chance, self.stopping, self.count = postgres, random.Random(seed), threading.Event(), 0

    def run(self):
        with self.postgres.connect() as connection:
            while not self.stopping.wait(0.03):
                try:
                    with connection.transaction(force_rollback=self.chance.random() < 0.05):
                        for _ in range(self.chance.randint(1, 4)):
                            connection.execute(self._statement(connection))
                except psycopg.errors.UniqueViolation:
                    continue
                self.count += 1

    def _statement(self, connection):
        id, other, region = self.chance.randrange(300), self.chance.randrange(300), self.chance.choice("abc")
        has_tier = connection.execute("SELECT 1 FROM pg_attribute WHERE attname = 'tier'").fetchone()
        return self.chance.choice(
            [
                f"INSERT INTO orders VALUES ({id}, '{region}', {other} / 7.0, now(), {LARGE})",
                f"INSERT INTO orders VALUES ({id}, '{region}', {other}, NULL, 'short')",
                f"UPDATE orders SET price = price + 1, at = now() WHERE id % 60 = {id % 60} AND id < 1000",
                f"UPDATE orders SET region = '{region}' WHERE id = {id}",
                f"UPDATE orders SET body = {LARGE} WHERE id = {id}",
                f"UPDATE orders SET id = {other} WHERE id = {id}",
                f"UPDATE orders SET {'tier' if has_tier else 'price'} = {other} WHERE id = {id}",
                f"DELETE FROM orders WHERE id = {id}",
            ]
        )


def test_the_table_equals_its_database_after_ingestion_was_killed_at_random(follow, postgres):
    postgres.run(
        "CREATE TABLE orders (id int PRIMARY KEY, region text NOT NULL DEFAULT 'a', price numeric(12,2), "
        "at timestamptz, body text)",
        "ALTER TABLE orders ALTER body SET STORAGE EXTERNAL",
        f"INSERT INTO orders SELECT n, 'a', n, now(), {LARGE} FROM generate_series(0, 299, 2) n",
    )
    shop, chance = Shop(postgres, seed=1), random.Random(2)
    shop.start()
    try:
        orders = follow(load=True, partition_by="region", commit_interval="1s", source={"max_batch_rows": 300})

        def start():
            command = [LAKEWRIGHT, "ingest", "--continuous", "--json"]
            process = subprocess.Popen(command, cwd=orders.folder, stdout=subprocess.PIPE, stderr=log)
            assert process.stdout.readline(), Path(log.name).read_text()  # its first commit
            return process

        with (orders.folder / "errors.log").open("w") as log:
            for life in range(6):
                with start() as process:
                    time.sleep(chance.uniform(0, 1.2))
                    process.kill()
                if life == 1:
                    orders.load()
                if life == 2:
                    postgres.run("ALTER TABLE orders ADD COLUMN tier smallint")
                if life == 4:
                    orders.table.maintenance.compact()
            with start() as process:
                process.send_signal(signal.SIGTERM)
                process.communicate(timeout=60)
            assert process.returncode == 0
    finally:
        shop.stopping.set()
        shop.join()

    orders.configure(partition_by="region", verify={"database": {"url": postgres.url, "table": "orders"}})
    catch_up(orders, postgres)
    result = subprocess.run([LAKEWRIGHT, "verify", "orders"], cwd=orders.folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    columns = ("id", "region", "price", "at", "body", "tier")
    assert orders.rows(*columns) == postgres.run(f"SELECT {', '.join(columns)} FROM orders ORDER BY id")
    assert shop.count > 100
    assert any(tier for _, tier in orders.rows("id", "tier"))
    assert (orders.quarantined(), orders.failing().keys() & {"log_gaps"}) == ([], set())


COLUMNS = {
    "small": ("smallint NOT NULL DEFAULT 0", "1"),
    "single": ("real", "1.1"),
    "double": ("float8", "'-Infinity'"),
    "price": ("numeric(12,2)", "-1234.56"),
    "ratio": ("numeric", "0.1250"),
    "no_number": ("numeric", "'NaN'"),
    "day": ("date", "'2025-03-02'"),
    "never": ("date", "'infinity'"),
    "micros": ("timestamp", "'2025-03-02 07:00:05.123456'"),
    "millis": ("timestamp(3)", "'2025-03-02 07:00:05.123'"),
    "endless": ("timestamp", "'infinity'"),
    "zoned": ("timestamptz", "'2025-03-02 07:00:05.123456+02'"),
    "always": ("timestamptz", "'-infinity'"),
    "clock": ("time", "'10:00:00.123456'"),
    "span": ("interval", "'2 days 3 seconds'"),
    "months": ("interval", "'1 year 2 months'"),
    "round": ("numeric", "1200"),
    "zoned_clock": ("timetz", "'10:00:00.5+02'"),
    "cash": ("money", "12.34"),
    "padded": ("char(4)", "'ab'"),
    "yes": ("boolean", "true"),
    "one_bit": ("bit(1)", "B'1'"),
    "bits": ("bit(10)", "B'1000000011'"),
    "address": ("inet", "'10.0.0.1'"),
    "mood": ("mood", "'glad'"),
    "spelt": ("json", """'{"a":  1}'"""),
    "period": ("int4range", "'[1,5)'"),
    "few_bits": ("bit(20)", "B'00000000000000000011'"),
    "some_bits": ("varbit(20)", "B'0000000011'"),
    "no_bits": ("varbit", "B'000'"),
    "network": ("inet", "'10.0.0.0/8'"),
    "prices": ("numeric(12,2)[]", "ARRAY[1.5, NULL]"),
    "moments": ("timestamptz[]", "ARRAY[now()]"),
    "uid": ("uuid", "gen_random_uuid()"),
    "document": ("jsonb", f"jsonb_build_object('a', {LARGE})"),
    "blob": ("bytea", f"{LARGE}::bytea"),
    "body": ("text", LARGE),
    "words": ("text[]", f"ARRAY[{LARGE}, NULL]"),
    "numbers": ("int[]", "(SELECT array_agg(n) FROM generate_series(1, 2000) n)"),
    "days": ("date[]", "(SELECT array_agg(current_date) FROM generate_series(1, 2000))"),
    "uids": ("uuid[]", "(SELECT array_agg(gen_random_uuid()) FROM generate_series(1, 500))"),
}


@pytest.mark.parametrize("schemas", [True, False], ids=["with schemas, loaded first", "without, loaded last"])
def test_every_type_survives_snapshots_updates_key_changes_and_a_truncate(follow, postgres, schemas):
    insert = f"INSERT INTO orders SELECT n, {', '.join(value for _, value in COLUMNS.values())} FROM unnest(%s) n"
    large = ("document", "blob", "body", "words", "numbers", "days", "uids")
    postgres.run(
        "CREATE TYPE mood AS ENUM ('glad')",
        f"CREATE TABLE orders (id int PRIMARY KEY, {', '.join(f'{n} {kind}' for n, (kind, _) in COLUMNS.items())})",
        *(f"ALTER TABLE orders ALTER {name} SET STORAGE EXTERNAL" for name in large),
        insert % "ARRAY[1, 2, 3]",
    )
    source = {} if schemas else {"time_formats": {"millis": "epoch_ms"}}
    orders = follow({"value.converter.schemas.enable": str(schemas).lower()}, load=True, source=source)
    if schemas:
        orders.load()
    postgres.run("UPDATE orders SET small = 2", "UPDATE orders SET id = id + 10", "DELETE FROM orders WHERE id = 13")
    with postgres.connect() as connection, connection.cursor().copy("COPY orders (id) FROM STDIN") as copy:
        copy.write("4\n5\n6\n")
    catch_up(orders, postgres)
    orders.load()
    assert (differences(orders), orders.quarantined()) == ([], [])
    assert [orders.row(11)[name] for name in large[1:-1]] == list(
        postgres.run(f"SELECT {', '.join(large[1:-1])} FROM orders WHERE id = 11")[0]
    )

    postgres.run("TRUNCATE orders", insert % "ARRAY[1, 20]", "ALTER TABLE orders REPLICA IDENTITY FULL")
    postgres.run("UPDATE orders SET small = 3", "DELETE FROM orders WHERE id = 1")
    postgres.run("INSERT INTO orders (id) VALUES (9500)")
    catch_up(orders, postgres)
    assert (orders.rows("id"), differences(orders)) == ([(20,), (9500,), (9501,)], [])


def test_verify_finds_what_debezium_does_not_send(follow, postgres):
    postgres.run("CREATE TABLE orders (id int PRIMARY KEY, level int DEFAULT 7)", "INSERT INTO orders VALUES (1, NULL)")
    faithful, lossy = follow(), follow({"value.converter.replace.null.with.default": "true"})
    for orders in (faithful, lossy):
        catch_up(orders, postgres)
    assert (faithful.row(1)["level"], lossy.row(1)["level"]) == (None, 7)
    assert len(differences(lossy)) == 1

    postgres.run("ALTER TABLE orders ADD COLUMN tier int DEFAULT 5")
    catch_up(faithful, postgres)
    assert faithful.rows("id", "tier") == [(1, None), (9001, None), (9002, None), (9003, 5)]
    assert len(differences(faithful)) == 3
    assert "gained 'tier'" in faithful.failing()["log_gaps"]


def test_a_repair_mends_a_table_while_its_database_changes_and_its_stream_runs(follow, postgres):
    def run(*arguments, status):
        command = [LAKEWRIGHT, *arguments, "--json"]
        result = subprocess.run(command, cwd=orders.folder, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout)

    postgres.run(
        "CREATE TABLE orders (id int PRIMARY KEY, region text NOT NULL DEFAULT 'a', price numeric(12,2), "
        "at timestamptz, body text)",
        "ALTER TABLE orders ALTER body SET STORAGE EXTERNAL",
        f"INSERT INTO orders SELECT n, 'a', n, now(), {LARGE} FROM generate_series(0, 299, 2) n",
        "INSERT INTO orders (id) SELECT generate_series(1000, 1049)",
    )
    orders = follow(partition_by="region", commit_interval="1s", source_delay="5s")
    catch_up(orders, postgres)
    orders.table.delete(pa.table({"id": pa.array([1000, 1001], pa.int32())}))
    shop, command = Shop(postgres, seed=3), [LAKEWRIGHT, "ingest", "--continuous"]
    with subprocess.Popen(command, cwd=orders.folder, stdout=subprocess.DEVNULL) as stream:
        shop.start()
        try:
            found = run("verify", "orders", status=1)
            assert ([each["key"] for each in found["differences"]], found["lagging"] > 0) == (["1000", "1001"], True)
            postgres.run("ALTER TABLE orders ADD COLUMN tier smallint DEFAULT 5")
            assert run("verify", "orders", "--repair", status=0)["repair"]["before"]["changed_columns"]["tier"] >= 48
        finally:
            shop.stopping.set()
            shop.join()
            stream.terminate()

    catch_up(orders, postgres)
    assert differences(orders) == []


def test_a_deferrable_key_and_a_key_of_the_tables_own_follow_their_rows(follow, postgres):
    postgres.run(
        "CREATE TABLE orders (id int PRIMARY KEY DEFERRABLE, sku int UNIQUE DEFERRABLE DEFAULT random() * 1e9)",
        "ALTER TABLE orders REPLICA IDENTITY FULL",
        "INSERT INTO orders SELECT n, n FROM generate_series(1, 40) n",
    )
    by_id = follow()
    (by_id.folder / "sku").mkdir()
    by_sku = Follower(by_id.folder / "sku", by_id.topic)
    by_sku.configure(key="sku", verify={"database": {"url": postgres.url, "table": "orders"}})
    postgres.run(
        "UPDATE orders SET id = id + 1", "UPDATE orders SET sku = 41 - sku", "UPDATE orders SET sku = 0 WHERE id = 7"
    )
    for orders in (by_id, by_sku):
        catch_up(orders, postgres)
    by_id.ingest()
    assert (differences(by_id), differences(by_sku), by_id.failing(), by_sku.failing()) == ([], [], {}, {})


def test_a_generated_column_fails_a_check_and_a_longer_key_stops_the_source(follow, postgres):
    postgres.run(
        "CREATE TABLE orders (id int PRIMARY KEY, shop int DEFAULT 1, twice int GENERATED ALWAYS AS (2 * id) STORED)",
        "INSERT INTO orders VALUES (1)",
    )
    orders = follow()
    catch_up(orders, postgres)
    assert "'twice'" in orders.failing()["vanished_columns"]

    postgres.run("ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (id, shop)")
    postgres.run("INSERT INTO orders VALUES (1, 2)")
    with pytest.raises(DataError, match=r"the database's key is \(id, shop\)"):
        wait_until(lambda: orders.ingest() and False, "the source to stop", 60)
    orders.migrate(partial(orders.configure, key=["id", "shop"]))
    orders.ingest()
    assert sorted(orders.rows("id", "shop")) == postgres.run("SELECT id, shop FROM orders ORDER BY 1, 2")


@pytest.mark.parametrize(
    "options",
    [{}, {"delete.tombstone.handling.mode": "rewrite", "add.fields": "op,lsn,source.ts_ms"}],
    ids=["as it comes", "with added fields"],
)
def test_flattened_messages_are_read_as_changes(follow, postgres, options):
    postgres.run(
        "CREATE TABLE orders (id int PRIMARY KEY, n int, body text)",
        "ALTER TABLE orders ALTER body SET STORAGE EXTERNAL",
        f"INSERT INTO orders SELECT n, n, {LARGE} FROM generate_series(1, 6) n",
    )
    options = {"type": "io.debezium.transforms.ExtractNewRecordState", **options}
    orders = follow({"transforms": "flat", **{f"transforms.flat.{name}": value for name, value in options.items()}})
    postgres.run("UPDATE orders SET n = 0", "DELETE FROM orders WHERE id < 3", "INSERT INTO orders VALUES (1)")
    catch_up(orders, postgres)
    assert (len(orders.rows("id")), differences(orders), orders.quarantined()) == (6, [], [])
