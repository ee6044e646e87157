"""Real MySQL, through real Debezium and Kafka and a switch to a replica, into a table that `verify` finds equal."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.kafka.servers import wait_until
from tests.sources.topics import Follower
from tests.support.mysql import running_mysql

pytestmark = pytest.mark.kafka

LAKEWRIGHT = Path(sys.executable).with_name("lakewright")
COLUMNS = "id int PRIMARY KEY, n int, price decimal(12,2), at datetime(6), doc json, body text, photo blob"
VALUES = """0, 1.5, now(6), '{"b": [1, "x,y"], "a": {}}', uuid(), x'00ff'"""


def insert(*ids):
    return f"INSERT INTO orders VALUES {', '.join(f'({id}, {VALUES})' for id in ids)}"


def catch_up(orders, server):
    """Ingest until a change of every row has come, so that no partition is behind."""
    server.run("UPDATE orders SET at = now(6)")
    wanted = server.run("SELECT id, at FROM orders ORDER BY id")
    deadline = time.monotonic() + 45
    while orders.ingest() is not None and orders.rows("id", "at") != wanted and time.monotonic() < deadline:
        time.sleep(0.2)


def verify(orders):
    done = subprocess.run([LAKEWRIGHT, "verify", "orders"], cwd=orders.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_table_equals_its_database_after_a_switch_to_a_replica(tmp_path, broker, connect):
    with running_mysql(1) as primary, running_mysql(2) as replica:
        replica.replicate(primary)
        for server in (primary, replica):
            server.run("SET GLOBAL binlog_row_image = NOBLOB")
        primary.run(f"CREATE TABLE orders ({COLUMNS})", insert(*range(1, 13)), *["FLUSH BINARY LOGS"] * 5)
        connect.follow_mysql(primary, "mysql")
        topic = SimpleNamespace(name="mysql.shop.orders", address=broker.address)
        admin = AdminClient({"bootstrap.servers": broker.address})
        wait_until(lambda: topic.name in admin.list_topics().topics, "the table's topic")
        orders = Follower(tmp_path, topic)

        def follow(server):
            orders.configure(initial_load={"database": {"url": server.url, "table": "orders"}})

        follow(primary)
        orders.load()
        primary.run("UPDATE orders SET n = 1", "UPDATE orders SET id = 20 WHERE id = 1")
        catch_up(orders, primary)
        assert any("__debezium_unavailable_value" in text for text in sent(broker, topic.name))
        verify(orders)

        # The connector may get these from either server, and then has those of the replica itself.
        primary.run("UPDATE orders SET n = 2", "DELETE FROM orders WHERE id = 2")
        replica.take_over_from(primary)
        connect.follow_mysql(replica, "mysql")
        follow(replica)
        replica.run("UPDATE orders SET n = 3, price = id", "DELETE FROM orders WHERE id IN (3, 4)", insert(2, 30))
        catch_up(orders, replica)
        assert replica.run("SHOW BINARY LOGS")[-1][0] < "binlog.000006"
        assert (len(orders.rows("id")), orders.quarantined(), orders.failing()) == (11, [], {})
        verify(orders)


def sent(broker, topic):
    consumer = Consumer({"bootstrap.servers": broker.address, "group.id": "test"})
    consumer.assign([TopicPartition(topic, partition, 0) for partition in range(3)])
    with closing(consumer):
        return [(message.value() or b"").decode() for message in consumer.consume(20, 20)]
