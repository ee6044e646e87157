"""Tables that name one topic share one read of it, and each keeps its own checkpoint."""

import json
from contextlib import closing
from datetime import timedelta

import pytest
import yaml

from lakewright.project import Project, SourceFailure
from lakewright.sources.kafka import memory, reading
from lakewright.sources.kafka.cluster import Cluster
from tests.sources.topics import MemoryTopic, RealTopic

TABLES = ("a", "b", "c")


@pytest.fixture(params=["memory", pytest.param("broker", marks=pytest.mark.kafka)])
def topic(request, monkeypatch):
    if request.param == "broker":
        return RealTopic(request.getfixturevalue("broker").address, partitions=2)
    topic = MemoryTopic(2)
    monkeypatch.setattr(Cluster, "join", lambda settings: topic)
    return topic


@pytest.fixture
def fetched(monkeypatch):
    """The partition and offset of every message that a consumer has given."""
    places, consume = [], reading._consume

    def counting(consumer, count):
        records = consume(consumer, count)
        places.extend((record.partition(), record.offset()) for record in records if record.error() is None)
        return records

    monkeypatch.setattr(reading, "_consume", counting)
    return places


@pytest.fixture
def configure(tmp_path, topic):
    def write(**by_table):
        kafka = {"bootstrap_servers": topic.address, "topic": topic.name}
        tables = {name: {"sources": {"events": {"kafka": kafka, **by_table.get(name, {})}}} for name in TABLES}
        project = {"defaults": {"key": "id", "commit_interval": "1s"}, "tables": tables}
        (tmp_path / "lakewright.yaml").write_text(yaml.safe_dump(project))
        return Project.open(tmp_path)

    return write


def send(topic, ids):
    for id in ids:
        topic.send({"id": id, "kind": "odd" if id % 2 else "even"}, partition=id % 2)


def ids(project, table):
    return sorted(project.table(table).scan().to_arrow()["id"].to_pylist())


def offsets(project, table):
    return list(json.loads(project.table(table).checkpoints()["events"])["offsets"].values())


def test_each_message_is_fetched_once_whatever_the_tables_make_of_it(topic, configure, fetched):
    send(topic, range(20))
    with configure(b={"transform": "FROM source WHERE kind = 'odd'"}, c={"max_batch_rows": 7}) as project:
        batches = list(project.ingest_many())
        assert [ids(project, name) for name in TABLES] == [list(range(20)), list(range(1, 20, 2)), list(range(20))]
        assert [offsets(project, name) for name in TABLES] == [[10, 10]] * 3
    assert sorted(batch.table for batch in batches) == ["a", "b", "c", "c", "c"]
    assert len(fetched) == len(set(fetched)) == 20


def test_tables_at_different_offsets_each_take_what_they_lack(topic, configure, fetched):
    with configure() as project:
        send(topic, range(6))
        list(project.ingest_many(["a", "b"]))
        send(topic, range(6, 10))
        list(project.ingest_many(["a"]))
        send(topic, range(10, 16))
        fetched.clear()
        rows = {batch.table: batch.rows for batch in project.ingest_many(["c", "b", "a"], workers=1)}
        assert rows == {"a": 6, "b": 10, "c": 16}
        assert [ids(project, name) for name in TABLES] == [list(range(16))] * 3
    assert len(set(fetched)) == 16


def test_a_table_that_fails_spares_the_others_and_later_catches_up(topic, configure, fetched):
    send(topic, range(8))
    with configure(a={"transform": "SELECT missing FROM source"}) as project:
        events = list(project.ingest_many())
        assert [event.table for event in events if isinstance(event, SourceFailure)] == ["a"]
        assert (ids(project, "b"), ids(project, "c"), len(fetched)) == (list(range(8)), list(range(8)), 8)
    with configure() as project:
        assert [(batch.table, batch.rows) for batch in project.ingest_many()] == [("a", 8)]


@pytest.mark.slow
@pytest.mark.parametrize("cache_bytes", [2**20, 1], ids=["cached", "evicted"])
def test_a_paused_table_holds_up_no_other_and_misses_nothing(topic, configure, fetched, monkeypatch, cache_bytes):
    monkeypatch.setattr(memory, "_MOST_BYTES", cache_bytes)

    def wait_for(events, **rows):
        while any(rows.values()):
            batch = next(events)
            rows[batch.table] -= batch.rows

    with configure() as project:
        events = project.ingest_many(continuous=True, duration=timedelta(minutes=2))
        with closing(events):
            project.pause("a")
            for first in (0, 4):
                send(topic, range(first, first + 4))
                wait_for(events, b=4, c=4)
            project.resume("a")
            wait_for(events, a=8)
        assert [ids(project, name) for name in TABLES] == [list(range(8))] * 3
    assert (len(fetched) == 8) == (cache_bytes > 1)


def test_nothing_stays_cached_once_every_table_has_committed_it(topic, configure, monkeypatch):
    caches, init = [], memory.MessageCache.__init__
    monkeypatch.setattr(memory.MessageCache, "__init__", lambda self: caches.append(self) or init(self))
    send(topic, range(4))
    with configure() as project, closing(project.ingest_many(continuous=True)) as events:
        assert sorted(next(events).table for _ in TABLES) == list(TABLES)
        assert [each._nbytes for each in caches] == [0]


@pytest.mark.kafka
def test_a_shared_read_passes_over_an_aborted_transaction(broker, tmp_path, fetched):
    topic = RealTopic(broker.address)
    producer = topic.producer(**{"transactional.id": topic.name})
    producer.init_transactions(60)
    for id, end in ((1, producer.commit_transaction), (2, producer.abort_transaction)):
        producer.begin_transaction()
        producer.produce(topic.name, json.dumps({"id": id}))
        producer.flush(60)
        end(60)
    topic.send({"id": 3})
    sources = {"events": {"kafka": {"bootstrap_servers": topic.address, "topic": topic.name}}}
    tables = {name: {"key": "id", "sources": sources} for name in TABLES}
    (tmp_path / "lakewright.yaml").write_text(json.dumps({"tables": tables}))
    with Project.open(tmp_path) as project:
        with closing(project.ingest_many(continuous=True, duration=timedelta(minutes=2))) as events:
            rows = 0
            while rows < 2 * len(TABLES):
                rows += next(events).rows
        assert [(ids(project, name), offsets(project, name)) for name in TABLES] == [([1, 3], [5])] * 3
    assert len(fetched) == 2
