"""Options that only a table's job knows, and that decide which rows stay."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.adoption.entry import imported_entry
from lakewright.adoption.hudi import PAYLOAD, RECORD_KEY_FIELDS
from lakewright.config.conventions import TimeFolders
from lakewright.schema.joda import time_folders
from tests.support.foreign import LOCAL_INDEX, MODEL, foreign_table
from tests.support.tables import state

COLUMNS = pa.schema({"id": pa.int64(), "seq": pa.int64(), "value": pa.string()})
MARKER = {"hoodie.payload.delete.field": "value", "hoodie.payload.delete.marker": "gone"}
OLD_COPY_ON_WRITE = {"version": 6, "type": "COPY_ON_WRITE"}
TTL = {"hoodie.partition.ttl.inline": "true", "hoodie.partition.ttl.strategy.days.retain": "10"}


def adopted(folder, options, values=None, **settings):
    """The second adoption is not shown the options."""
    path = foreign_table(folder, COLUMNS, [("1", "", {"id": 1, "seq": 5, "value": "a"})], values, **settings)
    assert not lw.adopt(path, options=options).entry.no_effect
    lw.adopt(path)
    return lw.Table.open(path)


def change(seq, value):
    return pa.table({"id": [1], "seq": [seq], "value": [value]}, COLUMNS)


def imported(options):
    return imported_entry({RECORD_KEY_FIELDS: "id", **options})


@pytest.mark.parametrize("kind", [OLD_COPY_ON_WRITE, {"version": 8}, {"version": 9}])
def test_the_jobs_delete_marker_deletes(tmp_path, kind):
    table = adopted(tmp_path, MARKER, **kind)

    table.upsert(change(6, "gone"))

    assert state(table) == []


def test_a_delete_marker_that_the_payload_ignores_deletes_nothing(tmp_path):
    table = adopted(tmp_path, MARKER | {PAYLOAD: f"{MODEL}.OverwriteWithLatestAvroPayload"}, **OLD_COPY_ON_WRITE)

    table.upsert(change(6, "gone"))

    assert state(table) == [(1, 6)]


def test_the_jobs_merge_mode_holds_where_the_table_records_none(tmp_path):
    table = adopted(tmp_path, {"hoodie.write.record.merge.mode": "COMMIT_TIME_ORDERING"}, **OLD_COPY_ON_WRITE)

    table.upsert(change(2, "later"))

    assert state(table) == [(1, 2)]


@pytest.mark.parametrize("name", ["hoodie.datasource.write.record.merger.strategy", "hoodie.record.merge.strategy.id"])
def test_a_job_with_a_merger_of_its_own_is_refused(tmp_path, name):
    with pytest.raises(lw.UnsupportedTableError, match="merger 1234"):
        adopted(tmp_path, {name: "1234"}, **OLD_COPY_ON_WRITE)


def test_a_time_in_the_wrong_unit_gets_no_folder(tmp_path):
    values = {"hoodie.table.keygenerator.type": "TIMESTAMP", "hoodie.keygen.timebased.output.dateformat": "yyyy"}
    stored = [("1", "2026", {"id": 1, "seq": 1772407800})]
    path = foreign_table(tmp_path, COLUMNS, stored, values, partition_by="seq", ordering="id")
    lw.adopt(path, options=LOCAL_INDEX)

    with pytest.raises(lw.DataError, match="years 1 to 9999"):
        lw.Table.open(path).upsert(change(1772407800000, "milliseconds"))


def test_a_folder_keeps_summer_time_after_2037():
    times = [datetime(*day, 4, 30, tzinfo=UTC) for day in [(2026, 7, 1), (2040, 7, 1), (2040, 1, 1), (9999, 12, 31)]]
    rule = TimeFolders(pattern="yyyy/MM/dd", tick_ns=1000, zone="America/New_York")

    assert time_folders(pa.array(times), rule).to_pylist() == ["2026/07/01", "2040/07/01", "2039/12/31", "9999/12/30"]


def test_a_time_in_text_keeps_summer_time_after_2037():
    texts = ["2026-07-01 19:30", "2040-07-01 19:30", "2040-01-01 19:30"]
    zones = {"input_zone": "America/New_York", "zone": "UTC"}
    rule = TimeFolders(pattern="yyyy/MM/dd", input_patterns=("yyyy-MM-dd HH:mm",), **zones)

    assert time_folders(pa.array(texts), rule).to_pylist() == ["2026/07/01", "2040/07/01", "2040/01/02"]


@pytest.mark.parametrize("name", ["partition.selected", "class"])
def test_a_time_to_live_for_some_partitions_is_not_given_to_all(name):
    entry = imported(TTL | {f"hoodie.partition.ttl.strategy.{name}": "scratch"})

    assert "partition_ttl" not in entry.settings
    assert any("partition_ttl" in note for note in entry.notes)
    assert imported(TTL).settings["partition_ttl"] == "10d"


def test_hudis_ways_of_saying_no_limit_are_understood():
    source = {"hoodie.streamer.source.kafka.topic": "orders", "--source-limit": str(2**63 - 1)}

    settings = imported(source | {"hoodie.parquet.small.file.limit": "-1"}).settings

    assert settings["small_file_limit"] == 0
    assert "max_batch_rows" not in settings["sources"]["stream"]
