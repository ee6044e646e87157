"""Debezium JSON from Kafka into a table, against a bare loop that only consumes the same messages.

Run it from the repository as `python -m benchmarks.streams`. It starts a broker, and needs Java 17 and Maven.
"""

import argparse
import base64
import json
import random
import tempfile
from pathlib import Path

import confluent_kafka as kafka
import pyarrow.compute as pc
import yaml

from benchmarks.measuring import Measure, measure, typical, verdict
from lakewright.project import Project
from tests.kafka.servers import running_kafka
from tests.sources.events import decimal, field
from tests.sources.topics import RealTopic

PARTITIONS = 4
TARGET, TARGET_WITH_SCHEMAS = 0.4, 0.3
COLUMNS = [
    field("order_id", "int64"),
    field("customer_id", "int64"),
    field("status", "string"),
    field("region", "string"),
    decimal("amount", 12, 2),
    field("created", "int64", "io.debezium.time.MicroTimestamp"),
    field("note", "string"),
]
_TEXTS = ("version", "connector", "name", "snapshot", "db", "sequence", "schema", "table")
_NUMBERS = ("ts_ms", "ts_us", "ts_ns")
_SOURCE = [*(field(n, "string") for n in _TEXTS), *(field(n, "int64") for n in (*_NUMBERS, "txId", "lsn", "xmin"))]
SCHEMA = {
    "type": "struct",
    "fields": [
        *(field(image, "struct", "shop.public.orders.Value", fields=COLUMNS) for image in ("before", "after")),
        field("source", "struct", "io.debezium.connector.postgresql.Source", fields=_SOURCE),
        field("op", "string"),
        *(field(name, "int64") for name in _NUMBERS),
    ],
}
HEADERS = [
    (f"__debezium.context.{name}", value)
    for name, value in (("connectorLogicalName", b"shop"), ("taskId", b"0"), ("connectorName", b"postgresql"))
]


def produce(topic: RealTopic, count: int, with_schema: bool) -> tuple[int, int]:
    """70% inserts, 25% updates, and 5% deletes with tombstones. Returns the live rows and their customers' sum."""
    chance, producer, live, ids = random.Random(1), topic.producer(**{"linger.ms": 50}), {}, []
    spell = json.JSONEncoder(separators=(",", ":")).encode
    wrapping = f'{{"schema":{spell(SCHEMA)},"payload":%s}}' if with_schema else "%s"
    sent = 0
    while sent < count:
        draw, micros, lsn = chance.random(), 1_772_359_200_000_000 + 1000 * sent, 24_000_000 + 200 * sent
        op = "c" if draw < 0.7 or not ids else "u" if draw < 0.95 else "d"
        place = chance.randrange(len(ids)) if ids else 0
        id = sent if op == "c" else ids[place]
        row = {
            "order_id": id,
            "customer_id": chance.randrange(10**6),
            "status": chance.choice(("created", "paid", "shipped", "delivered")),
            "region": ("eu", "us", "ap", "sa")[id % 4],
            "amount": base64.b64encode(chance.randrange(2**23).to_bytes(3)).decode(),
            "created": micros,
            "note": f"{chance.getrandbits(96):x}",
        }
        if op == "d":
            row = dict.fromkeys(row) | {"order_id": id}
            ids[place] = ids[-1]
            del live[id], ids[-1]
        else:
            live[id] = row["customer_id"]
            ids += [id] * (op == "c")
        times = {"ts_ms": micros // 1000, "ts_us": micros, "ts_ns": micros * 1000}
        texts = ("3.7.1.Final", "postgresql", "shop", "false", "shop", f'["{lsn - 80}","{lsn}"]', "public", "orders")
        source = dict(zip(_TEXTS, texts, strict=True)) | times | {"txId": sent, "lsn": lsn, "xmin": None}
        images = {"before": row, "after": None} if op == "d" else {"before": None, "after": row}
        value = wrapping % spell(images | {"source": source, "transaction": None, "op": op} | times)
        for each in (value, None) if op == "d" else (value,):
            producer.produce(topic.name, each, f'{{"order_id":{id}}}', id % PARTITIONS, headers=HEADERS)
            sent += 1
        if len(producer) > 50_000:
            producer.flush()
    producer.flush()
    return len(live), sum(live.values())


def consume(address: str, topic: str, count: int) -> None:
    """As fast as the client goes: large batches, no pause in fetching, and only each message's value is taken."""
    consumer = kafka.Consumer({"bootstrap.servers": address, "group.id": "bare", "fetch.queue.backoff.ms": 10})
    consumer.assign([kafka.TopicPartition(topic, partition, 0) for partition in range(PARTITIONS)])
    while count > 0:
        count -= len([message.value() for message in consumer.consume(min(count, 10_000), 1)])
    consumer.close()


def ingest(folder: Path) -> None:
    with Project.open(folder) as project:
        for _ in project.ingest("orders"):
            pass


def compare(name: str, address: str, scratch: Path, count: int, with_schema: bool, runs: int) -> None:
    topic = RealTopic(address, PARTITIONS)
    expected = produce(topic, count, with_schema)
    source = {"kafka": {"bootstrap_servers": address, "topic": topic.name}, "format": "debezium"}
    table = {"key": "order_id", "partition_by": "region", "type": "merge_on_read", "sources": {"cdc": source}}
    table["columns"] = {"amount": "decimal(12,2)", "created": "timestamp"}
    bare: list[Measure] = []
    ours: list[Measure] = []
    measure(consume, address, topic.name, count)  # warms the broker
    for run in range(runs):
        (folder := scratch / f"{topic.name}-{run}").mkdir()
        (folder / "lakewright.yaml").write_text(yaml.safe_dump({"tables": {"orders": table}}))
        bare.append(measure(consume, address, topic.name, count))
        ours.append(measure(ingest, folder))
        with Project.open(folder) as project:
            customers = project.table("orders").scan(columns=["customer_id"]).to_arrow()["customer_id"]
        if (len(customers), pc.sum(customers).as_py()) != expected:
            raise SystemExit("The table's rows are not those that were sent.")
    target = TARGET_WITH_SCHEMAS if with_schema else TARGET
    for step, measured in (("Bare loop", typical(bare)), ("lakewright", typical(ours))):
        figures = f"{measured.seconds:.1f} | {measured.cpu_seconds:.1f} | {count / measured.seconds:,.0f}"
        share = typical(bare).seconds / measured.seconds
        goal = verdict(target, share >= target) if step == "lakewright" else ""
        print(f"| {name} | {step} | {figures} | {share:.2f} | {goal} | {measured.peak_mb:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=2_000_000, help="without schemas; half as many with them")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_kafka(Path(folder)) as broker:
        print("| Messages | Consumer | Seconds | CPU seconds | Messages a second | Share | Target | Peak MB |")
        print(f"|{' --- |' * 8}")
        compare("Without schemas", broker.address, Path(folder), given.messages, False, given.runs)
        compare("With schemas", broker.address, Path(folder), given.messages // 2, True, given.runs)


if __name__ == "__main__":
    main()
