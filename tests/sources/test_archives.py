"""Debezium's events in files, as Kafka Connect's S3 sink and the console consumers write them."""

import gzip
import json

import pytest
import yaml

import lakewright as lw
from lakewright.ingest.positions import move_source, source_positions
from lakewright.ingest.quarantine.replay import replay_quarantine
from lakewright.ingest.validation import check_table
from lakewright.project import Project
from tests.sources.events import TOAST, Connector
from tests.sources.topics import Follower

COLUMNS = ("id", "title", "body", "_lakewright_position")


class Archive(Follower):
    """The table `orders`, with the source `cdc` reading the files that a topic was copied to."""

    def configure(self, source=None, **table):
        sources = {"cdc": {"files": "dump/**", "format": "debezium", **(source or {})}}
        table = {"key": "id", "type": "merge_on_read", "sources": sources, **table}
        self.put("lakewright.yaml", yaml.safe_dump({"tables": {"orders": table}}).encode())

    def put(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content, mtime=0) if name.endswith(".gz") else content)

    def as_the_s3_sink(self, flush_size=3):
        for partition, log in enumerate(self.topic.logs):
            for first in range(0, len(log), flush_size):
                name = f"dump/partition={partition}/shop.orders+{partition}+{first:010}.json.gz"
                self.put(name, lines(log[first : first + flush_size]))

    def as_a_console_consumer(self, name="dump/orders.jsonl", **options):
        records = (record for log in self.topic.logs for record in log if record)
        self.put(name, lines(sorted(records, key=lambda record: record.timestamp()), **options))


def lines(records, with_keys=False, end=b"\n"):
    def before(record):
        place = f"CreateTime:{record.timestamp()[1]}\tPartition:{record.partition()}\tOffset:{record.offset()}\t"
        return place.encode() + (record.key() or b"null") + b"\t" if with_keys else b""

    return b"".join(before(record) + (record.value() or b"null") + end for record in records)


@pytest.fixture
def archive(tmp_path, topic):
    return Archive(tmp_path / "archive", topic)


@pytest.fixture
def db(topic):
    return Connector(topic)


WRITERS = {
    "s3 sink": Archive.as_the_s3_sink,
    "console": Archive.as_a_console_consumer,
    "console with keys": lambda archive: archive.as_a_console_consumer(with_keys=True, end=b"\r\n"),
}


@pytest.mark.parametrize(
    ("writer", "spelling", "size"),
    [
        ("s3 sink", "bare", None),
        ("console", "schema", None),
        ("console with keys", "bare", None),
        pytest.param("s3 sink", "bare", 400, marks=pytest.mark.slow),
        pytest.param("console", "bare", 400, marks=pytest.mark.slow),
    ],
)
def test_an_archive_gives_the_rows_that_its_topic_gives(orders, archive, topic, writer, spelling, size):
    db = Connector(topic, spelling)
    for id in (7, 8):
        db.send("r", 5, {"id": id, "title": "truncated", "body": "x"})
    db.send("t", 50, partition=0)
    for id in (1, 2, 3, 4):
        db.send("c", 100 + id, {"id": id, "title": "new", "body": f"long {id}"})
    db.send("u", 200, {"id": 1, "title": "paid", "body": TOAST})
    db.send("d", 210, {"id": 2})
    db.change_key(220, 3, {"id": 5, "title": "moved", "body": TOAST})
    db.send("u", 300, {"id": 4, "title": "newer", "body": TOAST})
    db.send("u", 250, {"id": 4, "title": "sent again", "body": TOAST})
    archive.configure({"max_batch_size": size})
    WRITERS[writer](archive)

    orders.ingest()
    batches = archive.ingest()

    expected = [(1, "paid", "long 1", 200), (4, "newer", "long 4", 300), (5, "moved", "long 3", 220)]
    assert archive.rows(*COLUMNS) == orders.rows(*COLUMNS) == expected
    assert (len(batches) > 2, batches[-1].lag) == (bool(size), 0)
    assert (archive.ingest(), archive.quarantined()) == ([], [])


@pytest.mark.parametrize(("old", "new"), [(3, 4), (4, 3)])
@pytest.mark.parametrize("writer", ["s3 sink", "partition by partition"])
def test_the_halves_of_a_key_change_stay_together_among_concurrent_transactions(archive, topic, db, writer, old, new):
    db.send("c", 10, {"id": old, "title": "new", "body": "long"})
    for lsn in range(500, 506):  # these commit first, and go to the partition of the new key
        db.send("c", lsn, {"id": new + 3, "title": "other", "body": "short"})
    db.change_key(100, old, {"id": new, "title": "moved", "body": TOAST})
    archive.configure({"max_batch_size": 900})
    if writer == "s3 sink":
        archive.as_the_s3_sink()
    else:
        archive.put("dump/orders.jsonl", b"".join(map(lines, topic.logs)))

    assert len(archive.ingest()) > 1
    assert archive.rows("id", "body") == [(new, "long"), (new + 3, "short")]


def test_a_transaction_that_was_open_across_the_snapshot_wins_in_a_later_file(archive, db):
    db.send("r", 500, {"id": 1, "title": "snapshot"})
    archive.as_the_s3_sink(flush_size=1)
    archive.ingest()
    db.send("u", 400, {"id": 1, "title": "open"})
    archive.as_the_s3_sink(flush_size=1)
    assert [batch.rows for batch in archive.ingest()] == [1]
    assert archive.rows("title") == [("open",)]


@pytest.mark.parametrize("name", ["dump/orders.jsonl", "dump/orders.jsonl.gz"])
def test_of_a_file_that_grows_only_the_new_lines_are_taken(archive, topic, db, name):
    def append(content):
        with (archive.folder / name).open("ab") as file:
            file.write(gzip.compress(content) if name.endswith(".gz") else content)

    db.send("c", 10, {"id": 3, "title": "first"})
    archive.put(name, lines(topic.logs[0]).rstrip())
    archive.ingest()
    db.send("c", 20, {"id": 6, "title": "second"})
    append(b"\n" + lines(topic.logs[0][1:]) + b"{broken\n")
    assert [batch.rows for batch in archive.ingest()] == [1]
    assert [each.position for each in archive.quarantined()] == [f"{name}: line 3"]
    assert archive.rows("id") == [(3,), (6,)]


def test_a_quarantined_line_is_replayed_at_its_position(archive, db):
    archive.configure(columns={"title": "int64"})
    for id in (1, 2, 3):
        db.send("c", id, {"id": id, "title": "7"})
    db.send("u", 10, {"id": 1, "title": "pending"})
    db.send("u", 11, {"id": 2, "title": "pending"})
    db.send("u", 12, {"id": 2, "title": "8"})
    archive.as_a_console_consumer()
    archive.ingest()
    assert [each.position for each in archive.quarantined()] == [f"dump/orders.jsonl: line {n}" for n in (4, 5)]
    assert json.loads(archive.quarantined()[0].raw)["after"] == {"id": 1, "title": "pending"}

    archive.configure({"null_values": "pending"}, columns={"title": "int64"})
    [report] = replay_quarantine(archive.config)

    assert (report.released, report.ignored, report.remaining) == (2, 1, 0)
    assert archive.rows("id", "title") == [(1, None), (2, 8), (3, 7)]


def test_a_tombstone_whose_delete_was_compacted_away_deletes_its_printed_key(archive, topic, db):
    db.send("c", 10, {"id": 3, "title": "gone"})
    db.send("c", 11, {"id": 6, "title": "kept"})
    db.send("d", 20, {"id": 3})
    topic.compact_away(0, 2)
    archive.as_a_console_consumer(with_keys=True)
    archive.ingest()
    assert archive.rows("id") == [(6,)]


def test_truncates_can_be_ignored_and_the_placeholder_named(archive, db):
    archive.configure({"truncates": "ignore", "unavailable_value": "?"})
    db.send("c", 10, {"id": 1, "body": "long"})
    db.send("t", 20, partition=0)
    db.send("u", 30, {"id": 1, "body": "?"})
    archive.as_a_console_consumer()
    archive.ingest()
    assert archive.rows("id", "body") == [(1, "long")]


def test_a_file_that_stops_inside_a_message_is_not_taken(archive, topic, db):
    db.send("c", 10, {"id": 3})
    db.send("c", 20, {"id": 6})
    archive.put("dump/a.jsonl", lines(topic.logs[0])[:-20])
    with pytest.raises(lw.DataError, match=r"dump/a\.jsonl: its last line is no whole message"):
        archive.ingest()
    archive.put("dump/a.jsonl", lines(topic.logs[0]))
    archive.put("dump/empty.jsonl.gz", b"")
    assert check_table(archive.config).problems == []
    assert [(batch.rows, batch.lag) for batch in archive.ingest()] == [(2, 0)]


def test_a_message_that_is_being_written_waits_and_a_mended_one_leaves_the_quarantine(archive, topic, db):
    for id in (3, 6, 9):
        db.send("c", id, {"id": id})
    whole = lines(topic.logs[0])
    broken = whole.replace(b"\n", b"\n!", 1)
    archive.put("dump/a.jsonl", b"")
    with (archive.folder / "dump/a.jsonl").open("wb", buffering=0) as writer:
        writer.write(broken[:-20])
        archive.ingest()
        assert (archive.rows("id"), archive.ingest()) == ([(3,)], [])
        writer.write(broken[-20:])
    archive.ingest()
    assert (archive.rows("id"), len(archive.quarantined())) == ([(3,), (9,)], 1)
    archive.put("dump/a.jsonl", whole)
    archive.ingest()
    assert (archive.rows("id"), archive.quarantined()) == ([(3,), (6,), (9,)], [])


def test_a_file_that_goes_before_its_end_was_taken_stops_the_source_until_it_is_moved(archive, topic, db):
    archive.configure({"max_batch_size": 1})
    for id in (3, 6, 9):
        db.send("c", id, {"id": id})
    archive.put("dump/a.jsonl", lines(topic.logs[0][:2]))
    archive.put("dump/b.jsonl", lines(topic.logs[0][2:]))
    with Project.open(archive.folder) as project:
        assert next(project.ingest("orders")).rows == 1
    assert [each.lag for each in source_positions(archive.config)] == [2]
    (archive.folder / "dump/a.jsonl").unlink()
    with pytest.raises(lw.DataError, match=r"dump/a\.jsonl: was removed before all of it was taken"):
        archive.ingest()
    move_source(archive.config, "cdc", "dump/b.jsonl")
    archive.ingest()
    assert archive.rows("id") == [(3,), (9,)]


@pytest.mark.s3
def test_an_archive_on_s3_is_taken_once_though_a_batch_ends_inside_an_object(archive, topic, db, s3, s3_server):
    bucket, folder = s3.removeprefix("s3://").split("/")
    for id in (3, 6, 9):
        db.send("c", id, {"id": id})
    upload = {"Bucket": bucket, "Key": f"{folder}/t+0+0000000000.json.gz", "Body": gzip.compress(lines(topic.logs[0]))}
    s3_server.client.put_object(**upload)
    archive.configure({"files": s3, "max_batch_size": 1})
    assert [batch.rows for batch in archive.ingest()] == [1, 1, 1]
    s3_server.client.put_object(**upload)
    assert (archive.ingest(), archive.rows("id")) == ([], [(3,), (6,), (9,)])
