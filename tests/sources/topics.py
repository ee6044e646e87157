"""A topic to send to, in memory or on a real broker, and a project of one table that follows it."""

import json
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass

import confluent_kafka as kafka
import yaml
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from lakewright.config.project import load_project
from lakewright.ingest.loop import ingest_table, load_table
from lakewright.ingest.quarantine.replay import quarantined_rows
from lakewright.ingest.sink import TableSink
from lakewright.ingest.tables import open_table
from lakewright.project.project import Project
from lakewright.sources.kafka.cluster import TopicState
from tests.kafka.servers import wait_until


def encoded(value):
    return value if value is None or isinstance(value, bytes) else json.dumps(value).encode()


@dataclass(frozen=True)
class _Record:
    """What confluent-kafka's messages have."""

    fields: dict

    def __getattr__(self, name):
        return lambda: self.fields.get(name)


class MemoryTopic:
    """Stands in for the cluster and its consumers too, so that formats are tested with no server."""

    name, address, timeout = "shop.orders", "127.0.0.1:1", 5

    def __init__(self, partitions=3):
        self.logs = [[] for _ in range(partitions)]
        self.first = 0  # the partition that a consumer is served first
        self._now = time.time() - 3600

    def send(self, value, partition=0, key=None, headers=None, fresh=False):
        self._now += 0.002
        log, sent = self.logs[partition], int(1000 * (time.time() if fresh else self._now))
        fields = {"value": encoded(value), "key": encoded(key), "headers": headers, "timestamp": (1, sent)}
        log.append(_Record(fields | {"partition": partition, "offset": len(log)}))

    def compact_away(self, partition, offset):
        self.logs[partition][offset] = None

    def topic(self, name):
        return TopicState(name, "id", dict(enumerate(map(len, self.logs))), time.time() * 1000)

    def starts(self, topic):
        return dict.fromkeys(topic.ends, 0)

    def mirror(self, group, topic, offsets):
        pass

    def leave(self):
        pass

    @contextmanager
    def consumer(self, topic):
        yield self

    def assign(self, places):
        places = sorted(places, key=lambda place: (place.partition - self.first) % len(self.logs))
        self._queue = [record for place in places for record in self.logs[place.partition][place.offset :] if record]

    def consume(self, count, timeout):
        records, self._queue = self._queue[:count], self._queue[count:]
        return records


class RealTopic:
    def __init__(self, address, partitions=1, name=None):
        self.name, self.address = name or f"topic-{uuid.uuid4().hex[:8]}", address
        self.admin = AdminClient({"bootstrap.servers": address})
        self.create(partitions)

    def create(self, partitions, settings=None):
        self.admin.create_topics([NewTopic(self.name, partitions, 1, config=settings or {})])[self.name].result()
        self._wait_for(partitions)

    def recreate(self, settings=None):
        self.admin.delete_topics([self.name])[self.name].result()
        wait_until(lambda: self.name not in self.admin.list_topics().topics, "the topic to go")
        self.create(1, settings)

    def grow(self, partitions):
        self.admin.create_partitions([NewPartitions(self.name, partitions)])[self.name].result()
        self._wait_for(partitions)

    def expire(self, before, partition=0):
        for answer in self.admin.delete_records([kafka.TopicPartition(self.name, partition, before)]).values():
            answer.result()

    def producer(self, **settings):
        return kafka.Producer({"bootstrap.servers": self.address, "message.max.bytes": 2**25, **settings})

    def send(self, *values, partition=0):
        for value in values:
            self._producer.produce(self.name, encoded(value), partition=partition)
        assert self._producer.flush(60) == 0

    def _wait_for(self, partitions):
        def is_ready():
            self.admin.list_topics(self.name)  # or it would go by what it knew before
            places = {kafka.TopicPartition(self.name, n): kafka.admin.OffsetSpec.latest() for n in range(partitions)}
            return not any(answer.exception() for answer in self.admin.list_offsets(places).values())

        wait_until(is_ready, "the topic's partitions")
        self._producer = self.producer(**{"linger.ms": 0})


class Follower:
    """The table `orders`, keyed on `id`, with the source `cdc`."""

    def __init__(self, folder, topic):
        self.folder, self.topic = folder, topic
        self.configure()

    def configure(self, format="debezium", kafka=None, source=None, others=None, **table):
        settings = {"bootstrap_servers": self.topic.address, "topic": self.topic.name, **(kafka or {})}
        sources = {"cdc": {"kafka": settings, "format": format, **(source or {})}, **(others or {})}
        table = {"key": "id", "type": "merge_on_read", "sources": sources, **table}
        (self.folder / "lakewright.yaml").write_text(yaml.safe_dump({"tables": {"orders": table}}))

    @property
    def config(self):
        return load_project(self.folder).tables["orders"]

    @property
    def table(self):
        return open_table(self.config)

    @property
    def offsets(self):
        return list(json.loads(self.table.checkpoints()["cdc"])["offsets"].values())

    def load(self):
        return list(load_table(TableSink(self.config)))

    def ingest(self):
        """Each call is a restart: nothing but the table outlives it."""
        return list(ingest_table(TableSink(self.config)))

    def migrate(self, configure):
        """Build a new table under the settings that `configure` writes, and then have it name that table's path."""
        configure()
        with Project.open(self.folder) as project:
            configure(path=project.migrate("orders").destination)

    def rows(self, *columns):
        rows = self.table.scan(columns=columns).to_arrow().to_pylist()
        return sorted((tuple(row.values()) for row in rows), key=lambda row: row[0])

    def row(self, id):
        [row] = (row for row in self.table.scan().to_arrow().to_pylist() if row["id"] == id)
        return {name: value for name, value in row.items() if not name.startswith("_")}

    def failing(self):
        """Check the table, and return the cause of each check that fails."""
        with Project.open(self.folder) as project:
            status = project.monitor.check("orders")
        return {name: result.cause for name, result in status.checks.items() if not result.passed}

    def quarantined(self):
        return [row.rejected for row in quarantined_rows(self.config)]
