"""One seeded history of processes that ingest one topic into one table, while services run beside them.

After every commit, the table must hold exactly the messages that lie before its checkpoint, each taken once.
"""

import json
import random
import tempfile
from collections import Counter
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import yaml

import lakewright as lw
from lakewright.config.project import load_project
from lakewright.format.dialects import DIALECTS
from lakewright.format.instants import Instant
from lakewright.ingest.loop import Ingestor
from lakewright.ingest.quarantine.store import Quarantine
from lakewright.ingest.sink import TableSink
from lakewright.sources.kafka.cluster import Cluster
from lakewright.sources.registry import open_source
from lakewright.sources.source import SourceContext
from tests.simulation.world import EXPIRY_SECONDS, Faults, Process, World, one_worker
from tests.sources.events import TOAST, Connector
from tests.sources.topics import MemoryTopic

MESSAGES = 8
PASSING_FAILURES = (lw.StorageError, lw.RetryableError, lw.CommitUnknownError)


class Counts:
    """Each message adds to its key's sum, so one that is lost or taken twice shows. Some cannot be stored."""

    format, columns = "json", ("id", "n")
    table = "{merge: partial, strategies: {n: increment}, columns: {id: int64, n: int64}}"

    def __init__(self, topic):
        self._topic, self._sent = topic, []

    def send(self, rng):
        id, n = rng.randrange(4), 2 ** len(self._sent) if rng.random() < 0.8 else "unknown"
        self._sent.append((id % 2, len(self._topic.logs[id % 2]), id, n))
        self._topic.send({"id": id, "n": n}, id % 2)

    def expected(self, offsets):
        """The rows, and the number in quarantine, once the messages before these offsets are taken."""
        taken = [(id, n) for partition, offset, id, n in self._sent if offset < offsets.get(str(partition), 0)]
        sums = sum((Counter({id: n}) for id, n in taken if n != "unknown"), Counter())
        return sorted(sums.items()), sum(n == "unknown" for _, n in taken)


class DatabaseLog:
    """Debezium's messages for inserts, updates that leave a large value out, deletes and truncates."""

    format, columns = "debezium", ("id", "title", "body", "region")
    table = "{partition_by: region}"

    def __init__(self, topic):
        self._topic, self._connector = topic, Connector(topic, "schema")
        self._rows, self._sent = {}, []

    def send(self, rng):
        id, position = rng.randrange(3), 10 * (len(self._sent) + 1)
        op = "t" if self._rows and rng.random() < 0.12 else rng.choice("uuud") if id in self._rows else "c"
        place = (id % 2, len(self._topic.logs[id % 2]))
        row = {"id": id, "title": f"at {position}", "body": f"from {position}", "region": rng.choice(["eu", "us"])}
        if op == "t":
            self._rows.clear()
        elif op == "d":
            del self._rows[id]
        else:
            self._rows[id] = row | {"body": self._rows.get(id, row)["body"]}
        sent = {"t": None, "d": {"id": id}, "u": row | {"body": TOAST}, "c": row}[op]
        self._connector.send(op, position, sent, partition=place[0])
        self._sent.append((*place, op, id, self._rows.get(id)))

    def expected(self, offsets):
        rows = {}
        for partition, offset, op, id, row in self._sent:
            if offset < offsets.get(str(partition), 0):
                rows = {} if op == "t" else rows | {id: row}
        return sorted(tuple(row.values()) for row in rows.values() if row), 0


@cache
def _config(stream, type, version, metadata_table):
    source = {"kafka": {"bootstrap_servers": MemoryTopic.address, "topic": MemoryTopic.name}, "format": stream.format}
    table = {
        **yaml.safe_load(stream.table),
        "key": "id",
        "type": type,
        "version": version,
        "metadata_table": metadata_table,
        "lock_expiry": f"{EXPIRY_SECONDS}s",
        "sources": {"cdc": source | {"max_batch_rows": 3, "max_bad_share": 1}},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lakewright.yaml").write_text(yaml.safe_dump({"tables": {"orders": table}}))
        return load_project(folder).tables["orders"]


class IngestionHistory:
    """The table does not exist at first, so the processes also race to create it."""

    def __init__(self, seed, version=9, metadata_table=False):
        self._random = rng = random.Random(seed)
        self.world = World(seed, self._changed)
        self._topic, stream = MemoryTopic(2), rng.choice([Counts, DatabaseLog])
        self._topic.first = rng.randrange(2)
        self._stream = stream(self._topic)
        self._config = _config(stream, rng.choice(["copy_on_write", "merge_on_read"]), version, metadata_table)
        self._timeline = DIALECTS[version].timeline_folder
        self._judge = Process(self.world, "judge")
        self._offsets, self._reported = {}, set()

    def play(self):
        rng, faults = self._random, Faults.drawn(self._random)
        for _ in range(MESSAGES):
            sent_at = self.world.time + rng.choice([0, rng.uniform(0, EXPIRY_SECONDS)])
            self.world.at(sent_at, lambda: self._stream.send(rng))
        with (
            one_worker(),
            patch.object(Cluster, "join", lambda settings: self._topic),
            patch("uuid.uuid4", self._judge.new_id),
        ):
            for name in ("ingestor 1", "ingestor 2"):
                Process(self.world, name, faults).start(self._ingest_twice, rng.random())
            Process(self.world, "services", faults).start(self._maintain, rng.uniform(1, EXPIRY_SECONDS))
            self.world.run()
            self._recover()
        return self.world.trace

    def _sink(self, process):
        return TableSink(self._config, process, process.storage)

    def _ingest(self, process):
        source = open_source(self._config.sources["cdc"], SourceContext(process))
        with closing(Ingestor(source, self._sink(process))) as ingestor:
            for result in iter(ingestor.commit_next, None):
                assert result.instant.requested not in self._reported, "a commit was reported twice"
                self._reported.add(result.instant.requested)

    def _ingest_twice(self, process):
        for _ in range(2):
            with suppress(*PASSING_FAILURES):
                self._ingest(process)
            process.sleep(self._random.uniform(0, EXPIRY_SECONDS))

    def _maintain(self, process):
        services = [lambda it: it.compact(), lambda it: it.clean(retain_commits=3), lambda it: it.archive(1)]
        for service in self._random.choices(services, k=2):
            with suppress(*PASSING_FAILURES):
                if table := self._sink(process).open():
                    service(table.maintenance)
            process.sleep(self._random.uniform(0, EXPIRY_SECONDS / 2))

    def _recover(self):
        """With the faults over, one more run takes all that is left."""
        self.world.time += 3600
        self._ingest(self._judge)
        self._sink(self._judge).open().maintenance.clean(retain_commits=1)
        self._check()
        if self.world.failure:
            raise self.world.failure
        assert list(self._offsets.values()) == list(map(len, self._topic.logs)), "messages were left unread"

    def _changed(self, process, path):
        folder, _, name = path.rpartition("/")
        if folder == self._timeline and (instant := Instant.parse(name)) and instant.state == "completed":
            self._check()

    def _check(self):
        table = self._sink(self._judge).open()
        checkpoints = table.checkpoints()
        offsets = json.loads(checkpoints["cdc"])["offsets"] if "cdc" in checkpoints else {}
        assert all(offsets.get(partition, 0) >= at for partition, at in self._offsets.items()), "an offset went back"
        self._offsets = offsets
        rows = table.scan().to_arrow().to_pylist()
        rows = sorted(tuple(row.get(name) for name in self._stream.columns) for row in rows)
        quarantined = len(list(Quarantine("cdc", checkpoints, table.read_side_file)))
        assert (rows, quarantined) == self._stream.expected(offsets), "the table differs from the model"
