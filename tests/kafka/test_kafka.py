"""The Kafka source against a real broker."""

import json
import socket
import time
from contextlib import ExitStack, closing

import confluent_kafka as kafka
import psutil
import pytest
from typer.testing import CliRunner

import lakewright as lw
from lakewright.cli.main import app
from lakewright.ingest.loop import Ingestor
from lakewright.ingest.sink import TableSink
from lakewright.ingest.validation import check_table
from lakewright.project import Project
from lakewright.sources.registry import open_source
from lakewright.sources.source import Subscription
from tests.kafka.servers import SASL_PASSWORD, SASL_USER, wait_until
from tests.s3.server import free_port
from tests.sources.topics import Follower, RealTopic
from tests.support.tables import files_in

pytestmark = pytest.mark.kafka


@pytest.fixture
def topic(broker):
    return RealTopic(broker.address)


@pytest.fixture
def orders(tmp_path, topic):
    follower = Follower(tmp_path, topic)
    follower.configure("json")
    return follower


def rows(ids):
    return [{"id": id} for id in ids]


def move(orders, to, status=0):
    arguments = ["checkpoint", "orders", "--source", "cdc", "--to", to, "--project", orders.folder / "lakewright.yaml"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output


def test_only_committed_transactions_are_read_and_the_run_ends(orders, topic):
    producer = topic.producer(**{"transactional.id": topic.name})
    producer.init_transactions(60)

    def send(ids):
        producer.begin_transaction()
        for row in rows(ids):
            producer.produce(topic.name, json.dumps(row))
        producer.flush(60)

    send([1, 2, 3])
    producer.commit_transaction(60)
    send([4, 5])
    producer.abort_transaction(60)
    send([6])
    orders.ingest()
    assert (orders.rows("id"), orders.offsets) == ([(1,), (2,), (3,)], [7])
    assert orders.ingest() == []

    producer.commit_transaction(60)
    wait_until(lambda: orders.ingest(), "the commit's marker")
    assert (orders.rows("id"), orders.offsets) == ([(1,), (2,), (3,), (6,)], [9])


def test_idle_partitions_keep_their_offsets_and_a_new_one_is_read_from_its_start(orders, topic):
    topic.grow(2)
    topic.send(*rows(range(10)))
    topic.send(*rows(range(10, 20)), partition=1)
    with closing(Ingestor(open_source(orders.config.sources["cdc"]), TableSink(orders.config))) as running:
        assert running.commit_next().rows == 20
        topic.send(*rows([20]))
        assert [batch.rows for batch in orders.ingest()] == [1]
        topic.grow(3)
        topic.send(*rows([21, 22]), partition=2)
        running.source.refresh()
        assert running.commit_next().rows == 2
    assert orders.offsets == [11, 10, 2]
    before = files_in(orders.table)
    assert (orders.ingest(), files_in(orders.table)) == ([], before)


@pytest.mark.parametrize("limit", [{"max_batch_rows": 4}, {"max_batch_size": 4 * len('{"id": 10}')}])
def test_batches_are_bounded_and_report_the_lag(orders, topic, limit):
    orders.configure("json", source=limit)
    topic.send(*rows(range(10, 20)))
    assert [(batch.rows, batch.lag) for batch in orders.ingest()] == [(4, 6), (4, 2), (2, 0)]


def test_a_message_above_the_batchs_size_is_taken_alone_and_one_above_the_limit_is_set_aside(orders, topic):
    orders.configure("json", source={"max_batch_size": "1KiB"})
    topic.send({"id": 1, "text": "x" * 2**21}, {"id": 2, "text": "x" * 2**24}, {"id": 3})
    assert [(batch.rows, batch.quarantined) for batch in orders.ingest()] == [(1, 0), (0, 1), (1, 0)]


def test_a_compacted_topic_is_read_across_its_gaps(orders, topic):
    orders.configure("json", source={"max_batch_rows": 2})
    settings = {"cleanup.policy": "compact,delete", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    topic.recreate(settings)
    producer = topic.producer()
    for offset in range(16):
        id = 4 if offset <= 4 else 9 if offset <= 9 else 15
        producer.produce(topic.name, json.dumps({"id": id, "offset": offset}), key=str(id))
    producer.flush(60)
    topic.expire(before=4)
    time.sleep(0.2)
    producer.produce(topic.name, None, key="closes the segment, so that it can be compacted")
    producer.flush(60)

    def offsets_left():
        with closing(kafka.Consumer({"bootstrap.servers": topic.address, "group.id": "look"})) as consumer:
            consumer.assign([kafka.TopicPartition(topic.name, 0, kafka.OFFSET_BEGINNING)])
            return list(iter(lambda: consumer.poll(60).offset(), 16))

    wait_until(lambda: offsets_left() == [4, 9, 15], "compaction", 60)
    assert [batch.rows for batch in orders.ingest()] == [2, 1]
    assert orders.rows("id", "offset") == [(4, 4), (9, 9), (15, 15)]


def test_expired_offsets_stop_the_source_until_the_gap_is_skipped(orders, topic):
    topic.send(*rows(range(50)))
    orders.ingest()
    topic.send(*rows(range(50, 90)))
    topic.expire(before=80)
    with pytest.raises(lw.DataError, match=r"offsets 50 to 79 of partition 0 .* expired.*--to available"):
        orders.ingest()
    commits = len(orders.table.history())
    move(orders, "0:79", status=1)
    move(orders, "available")
    assert (orders.offsets, len(orders.table.history())) == ([80], commits + 1)
    assert [batch.rows for batch in orders.ingest()] == [10]


@pytest.mark.parametrize(("count", "cause"), [(10, "up to offset 50, but now ends at 10"), (60, "made again")])
def test_a_recreated_topic_stops_the_source(orders, topic, count, cause):
    topic.send(*rows(range(50)))
    with closing(Ingestor(open_source(orders.config.sources["cdc"]), TableSink(orders.config))) as running:
        running.commit_next()
        topic.recreate()
        topic.send(*rows(range(100, 100 + count)))
        with pytest.raises(lw.DataError, match=cause):
            orders.ingest()
        move(orders, "available")
        assert [batch.rows for batch in orders.ingest()] == [count]


def test_a_checkpoint_moves_to_an_end_an_offset_or_a_time(orders, topic):
    producer = topic.producer()
    for id in range(5):
        producer.produce(topic.name, json.dumps({"id": id}), timestamp=1_772_359_200_000 + 1000 * id)
    producer.flush(60)
    orders.ingest()
    for to, offset in (("earliest", 0), ("latest", 5), ("0:2", 2), ("2026-03-01T15:30:03+05:30", 3)):
        move(orders, to)
        assert orders.offsets == [offset]
    assert [batch.rows for batch in orders.ingest()] == [2]


def test_offsets_are_mirrored_to_a_group_that_is_never_trusted(orders, topic):
    orders.configure("json", {"group": topic.name})
    topic.send(*rows(range(3)))
    orders.ingest()
    with closing(kafka.Consumer({"bootstrap.servers": topic.address, "group.id": topic.name})) as monitor:
        assert monitor.committed([kafka.TopicPartition(topic.name, 0)], 60)[0].offset == 3
        topic.send(*rows(range(3, 6)))
        monitor.commit(offsets=[kafka.TopicPartition(topic.name, 0, 6)], asynchronous=False)
    assert [batch.rows for batch in orders.ingest()] == [3]


def test_two_topics_feed_one_table_with_a_checkpoint_each(orders, topic, broker):
    other = RealTopic(broker.address, partitions=2)
    orders.configure("json", others={"other": {"kafka": {"bootstrap_servers": [broker.address], "topic": other.name}}})
    topic.send({"id": 1, "by": "cdc"}, {"id": 2, "by": "cdc"})
    other.send({"id": 2, "by": "other"}, partition=1)
    orders.ingest()
    assert orders.rows("id", "by") == [(1, "cdc"), (2, "other")]
    assert (orders.offsets, json.loads(orders.table.checkpoints()["other"])["offsets"]) == ([2], {"0": 0, "1": 1})


def test_sasl_and_tls_are_passed_through_and_a_wrong_password_is_not_shown(orders, topic, broker, capfd):
    def configure(password):
        properties = {
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(broker.certificate),
            "sasl.mechanism": "PLAIN",
            "sasl.username": SASL_USER,
            "sasl.password": password,
        }
        orders.configure("json", {"bootstrap_servers": broker.secure_address, "properties": properties})

    topic.send({"id": 1})
    configure("wr0ng-s3cret")
    with pytest.raises(lw.ConfigError, match="Authentication failed") as refusal:
        orders.ingest()
    assert "s3cret" not in f"{refusal.value}{capfd.readouterr()}"
    configure(SASL_PASSWORD)
    orders.ingest()
    assert orders.rows("id") == [(1,)]


@pytest.mark.parametrize("fault", ["down", "silent"])
def test_a_broker_that_does_not_answer_is_an_error_that_names_it(orders, fault):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{free_port() if fault == 'down' else silent.getsockname()[1]}"
        orders.configure("json", {"bootstrap_servers": address, "timeout": "1s"})
        with pytest.raises(lw.StorageError, match=f"cannot be read from Kafka at {address} within 1 s"):
            orders.ingest()


def test_a_missing_topic_is_an_error_and_is_not_created(orders, topic):
    orders.configure("json", {"topic": "no.such"})
    with pytest.raises(lw.ConfigError, match=r"has no topic 'no\.such'"):
        orders.ingest()
    assert "no.such" not in topic.admin.list_topics().topics


def test_the_topic_of_an_empty_table_is_waited_for_but_not_in_silence(orders, topic, caplog):
    topic.name = f"{topic.name}.later"
    orders.configure()

    assert orders.ingest() == []

    missing = f"has no topic {topic.name!r}"
    assert missing in caplog.text
    with Project.open(orders.folder) as project:
        assert missing in str(project.monitor.check("orders"))
    assert missing in check_table(orders.config).problems[0]

    topic.create(1)
    topic.send({"op": "c", "after": {"id": 1}, "source": {"lsn": 5}})
    orders.ingest()
    assert orders.rows("id") == [(1,)]
    topic.admin.delete_topics([topic.name])[topic.name].result()
    wait_until(lambda: topic.name not in topic.admin.list_topics().topics, "the topic to go")
    with pytest.raises(lw.ConfigError, match="has no topic"):
        orders.ingest()


def test_open_sources_share_their_clients_and_give_them_up(orders, topic):
    topic.send({"id": 1})
    orders.ingest()
    config, checkpoint, process = orders.config, orders.table.checkpoints()["cdc"], psutil.Process()
    before = process.num_threads()
    with ExitStack() as stack:
        for _ in range(200):
            source = stack.enter_context(closing(open_source(config.sources["cdc"])))
            assert source.next_batch(Subscription("orders", checkpoint)) is None
        assert process.num_threads() < before + 10
    wait_until(lambda: process.num_threads() <= before, "the clients' threads to end", 10)
