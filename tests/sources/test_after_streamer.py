"""A table that Hudi Streamer filled: our source goes on where it stopped, and leaves it a way back."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.config.alerts import AlertsConfig
from lakewright.format import records
from lakewright.format.dialects import DIALECTS
from lakewright.ingest.positions import move_source, source_positions
from lakewright.interop import checkpoints as external_checkpoints
from lakewright.monitoring.probe import probe_table
from lakewright.services import archival
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import open_storage
from tests.sources.events import SPELLINGS, TOAST, Connector, array, field
from tests.sources.topics import Follower, RealTopic
from tests.support.foreign import LOCAL_INDEX, foreign_commit, foreign_table, payload

V1, V2 = "deltastreamer.checkpoint.key", "streamer.checkpoint.key.v2"
PLAIN = pa.schema({"id": pa.int64(), "seq": pa.int64(), "region": pa.string()})
OPERATION = {"_change_operation_type": pa.string()}


def take_over(follower, path, format="json"):
    settings = lw.adopt(path, options=LOCAL_INDEX).entry.settings
    assert settings.pop("sources")["stream"]["kafka"]["topic"] == follower.topic.name
    follower.configure(format, **settings)


def streamed(folder, checkpoint, **settings):
    return foreign_table(folder, PLAIN, [("0", "eu", message(0))], extra=checkpoint, partition_by="region", **settings)


def message(id, region="eu"):
    return {"id": id, "seq": 1, "region": region}


def newest_checkpoint(path, version, key):
    """As Hudi Streamer finds it."""
    return records.decode(max((path / DIALECTS[version].timeline_folder).glob("*commit")).read_bytes())[
        "extraMetadata"
    ][key]


def streamer_runs_again(follower, path, checkpoint):
    foreign_commit(path, str(int(max(each.last_time for each in follower.table.history())) + 1), checkpoint)


@pytest.mark.parametrize(("version", "key"), [(6, V1), (9, V2)])
def test_we_and_hudi_streamer_take_turns_at_a_topic(orders, topic, version, key):
    for id in range(6):
        topic.send(message(id), partition=id % 3)
    path = streamed(orders.folder, {key: f"{topic.name},0:1,1:2"}, version=version)
    take_over(orders, path)
    assert source_positions(orders.config)[0].lag == 3
    *_, (checked, _) = probe_table(orders.config, AlertsConfig(), None, datetime.now(UTC))
    assert checked.sources["cdc"].lag == 3

    orders.ingest()
    assert orders.rows("id") == [(0,), (2,), (3,), (5,)]
    assert newest_checkpoint(path, version, key) == f"{topic.name},0:2,1:2,2:2"

    topic.send(message(6))
    topic.send(message(7))
    streamer_runs_again(orders, path, {key: f"{topic.name},0:3,1:2,2:2"})
    assert [batch.rows for batch in orders.ingest()] == [1]
    assert orders.rows("id")[-2:] == [(5,), (7,)]

    move_source(orders.config, None, "earliest")
    assert [batch.rows for batch in orders.ingest()] == [8]


def test_two_sources_on_the_topic_do_not_share_one_checkpoint(orders, topic):
    for id in (1, 2, 3):
        topic.send(message(id))
    path = streamed(orders.folder, {V2: f"{topic.name},0:1"})
    source = {"kafka": {"bootstrap_servers": topic.address, "topic": topic.name}, "format": "json"}
    shifted = {"transform": "SELECT id + 10 AS id, seq, region FROM source"}
    settings = lw.adopt(path, options=LOCAL_INDEX).entry.settings
    del settings["sources"]
    orders.configure("json", source=shifted, others={"stream": source}, **settings)

    orders.ingest()

    assert orders.rows("id") == [(0,), (2,), (3,), (11,), (12,), (13,)]


def test_a_checkpoint_that_is_only_in_the_archive_is_found(orders, topic):
    topic.send(message(1))
    topic.send(message(2))
    path = streamed(orders.folder, {V2: f"{topic.name},0:1"})
    for time in range(20210101000000000, 20210101000000003):
        foreign_commit(path, str(time), {})
    archive_first_commit(path)
    take_over(orders, path)

    orders.ingest()

    assert orders.rows("id") == [(0,), (2,)]


@pytest.mark.parametrize(("searched", "found"), [(2, None), (3, "orders,0:1")])
def test_only_the_end_of_the_archive_is_searched_for_a_checkpoint(tmp_path, monkeypatch, searched, found):
    monkeypatch.setattr(external_checkpoints, "_ARCHIVED_COMMITS_SEARCHED", searched)
    path = streamed(tmp_path, {V2: "orders,0:1"})
    for time in range(20210101000000000, 20210101000000005):
        foreign_commit(path, str(time), {})
    for _ in range(3):
        archive_first_commit(path)

    assert external_checkpoints.streamer_checkpoint(Timeline.load(open_storage(path, None), 9)) == found


def archive_first_commit(path):
    """As Hudi does, with no regard for a checkpoint."""
    timeline = Timeline.load(open_storage(path, None), 9)
    archival.move_to_archive(
        timeline, timeline.instants[:1], [archival.read_for_archive(timeline, timeline.instants[0])]
    )
    assert len(lw.Table.open(path).history()) == len(timeline.instants) - 1


def test_a_migrated_table_goes_on_from_hudi_streamers_checkpoint(orders, topic):
    topic.send(message(1))
    topic.send(message(2))
    lw.Table.open(streamed(orders.folder, {V1: f"{topic.name},0:1"})).migrate(orders.folder / "copy")
    orders.configure("json", path="copy", ordering="seq", partition_by="region", key_scope="partition")

    orders.ingest()

    assert orders.rows("id") == [(0,), (2,)]


def test_a_row_that_fits_no_folder_of_the_adopted_table_is_set_aside(orders, topic):
    for id in range(1, 20):
        topic.send(message(id, "../up" if id == 1 else "eu"))
    take_over(orders, streamed(orders.folder, {V1: f"{topic.name},0:0"}))

    orders.ingest()

    assert len(orders.rows("id")) == 19
    assert ["no safe one" in each.reason for each in orders.quarantined()] == [True]


@pytest.mark.parametrize("spelling", SPELLINGS[1:])
def test_postgres_events_get_hudi_streamers_columns_and_types(orders, topic, registry, spelling):
    own = {"id": pa.int64(), "body": pa.string(), "at": pa.int64(), "tags": pa.string()}
    first = {"body": "long", "at": 1, "tags": "[]", "_change_operation_type": "c", "_event_lsn": 100}
    path = foreign_table(
        orders.folder,
        pa.schema(own | OPERATION | {"_event_lsn": pa.int64()}),
        [(str(id), "", first | {"id": id}) for id in (1, 2, 3)],
        payload("debezium.PostgresDebeziumAvroPayload"),
        version=6,
        ordering="_event_lsn",
        extra={V1: f"{topic.name},0:0"},
    )
    settings = lw.adopt(path, options=LOCAL_INDEX).entry.settings
    format = settings.pop("sources")["stream"]["format"]
    orders.configure(format, {"schema_registry": registry.url}, **settings)
    columns = [field("id", "int64"), field("body", "string"), field("at", "int64", "io.debezium.time.MicroTimestamp")]
    connector = Connector(topic, spelling, registry, [*columns, array("tags", "string")])
    connector.send("u", 200, {"id": 1, "body": TOAST, "at": 1750000000123456, "tags": ["a", None]})
    connector.send("u", 50, {"id": 2, "body": "late"})
    connector.send("d", 300, {"id": 3})
    connector.send("r", None, {"id": 4})

    orders.ingest()

    assert orders.rows(*own, *OPERATION, "_event_lsn") == [
        (1, "long", 1750000000123456, "[a, null]", "u", 200),
        (2, "long", 1, "[]", "c", 100),
        (4, None, None, None, "r", 0),
    ]


@pytest.mark.parametrize("type", ["COPY_ON_WRITE", "MERGE_ON_READ"])
def test_mysql_positions_of_an_old_table_compare_as_numbers(orders, topic, type):
    origin = {"_event_bin_file": pa.string(), "_event_pos": pa.int64(), "_event_seq": pa.string()}
    first = {"title": "a", "_event_bin_file": "bin.999999", "_event_pos": 95, "_event_seq": "999999.95"}
    path = foreign_table(
        orders.folder,
        pa.schema({"id": pa.int64(), "title": pa.string()} | OPERATION | origin),
        [(str(id), "", first | {"id": id}) for id in (1, 2, 3)],
        payload("debezium.MySqlDebeziumAvroPayload") if type == "MERGE_ON_READ" else {},
        version=6,
        type=type,
        ordering="_event_seq",
        extra={V1: f"{topic.name},0:0"},
    )
    take_over(orders, path, "debezium")
    for op, id, file, place in [("u", 1, 999999, 410), ("u", 2, 999999, 9), ("d", 3, 1000000, 4)]:
        Connector(topic).send(op, {"file": f"bin.{file}", "pos": place}, {"id": id, "title": "b"})

    orders.ingest()

    assert orders.rows("id", "title", "_event_seq") == [(1, "b", "999999.410"), (2, "a", "999999.95")]


@pytest.mark.kafka
def test_a_real_topic_is_read_from_hudi_streamers_offsets_and_a_gap_stops_it(tmp_path, broker):
    topic = RealTopic(broker.address)
    topic.send(*map(message, range(1, 6)))
    orders, path = Follower(tmp_path, topic), streamed(tmp_path, {V1: f"{topic.name},0:3"}, version=6)
    take_over(orders, path)

    orders.ingest()
    assert orders.rows("id") == [(0,), (4,), (5,)]
    assert newest_checkpoint(path, 6, V1) == f"{topic.name},0:5"

    topic.send(*map(message, range(6, 9)))
    streamer_runs_again(orders, path, {V1: f"{topic.name},0:6"})
    topic.expire(7)
    with pytest.raises(lw.DataError, match="offsets 6 to 6 of partition 0"):
        orders.ingest()
