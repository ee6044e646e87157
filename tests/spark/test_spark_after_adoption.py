"""Spark loads a table. It then changes one copy, and we adopt and change another: Spark must find the two alike."""

import random
import shutil
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from tests.spark.judge import RELEASES
from tests.spark.sample import full
from tests.spark.scenarios.keys import DAYS_FROM_TEXT, DROP_PARTITION_COLUMNS, HIVE_STYLE, URL_ENCODED
from tests.spark.scenarios.registry import ALL, V6, V8, V9
from tests.spark.scenarios.writing import (
    COLUMNS,
    COPY_ON_WRITE,
    MERGE_ON_READ,
    MODEL,
    PLAIN_COLUMNS,
    SparkTable,
    deletion,
    key_generator,
    payload,
    row,
)
from tests.support.faults import run_and_kill_before_commit
from tests.support.foreign import LOCAL_INDEX, avro_record, foreign_table
from tests.support.tables import canonical

pytestmark = [pytest.mark.spark, pytest.mark.usefixtures("every_base_file_has_a_key_file")]

MOMENT = datetime(2026, 3, 1, 23, 30, 0, 120000, tzinfo=UTC)
TOAST = "__debezium_unavailable_value"
BUCKETS = {"hoodie.index.type": "BUCKET", "hoodie.bucket.index.num.buckets": "3"}
TIME_BASED = "hoodie.keygen.timebased."


@dataclass
class Kind:
    """Each of `places` gets the same changes. With `tells`, adoption is given the job's options."""

    options: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    columns: dict = field(default_factory=dict)
    places: tuple = ({"region": "eu"}, {"region": "us"})
    dress: object = dict
    releases: tuple = (V9,)
    tells: bool = False
    more: tuple = ()


def postgres(row):
    status = TOAST if row["status"] is None else row["status"]
    operation = "d" if row["_hoodie_is_deleted"] else "u"
    return row | {"_change_operation_type": operation, "_event_lsn": row["seq"], "status": status}


def mysql(row):
    file, position = f"{row['seq'] // 20 + 1:06}", row["seq"] % 20
    operation = {"_change_operation_type": "d" if row["_hoodie_is_deleted"] else "u"}
    return (
        row | operation | {"_event_bin_file": f"bin.{file}", "_event_pos": position, "_event_seq": f"{file}.{position}"}
    )


def of_mysql(ordering, releases):
    texts = dict.fromkeys(["_change_operation_type", "_event_bin_file", "_event_seq"], pa.string())
    columns = PLAIN_COLUMNS | texts | {"_event_pos": pa.int64()}
    merge = payload("debezium.MySqlDebeziumAvroPayload")
    settings = {"columns": columns, "ordering": ordering, "merge": merge}
    return Kind(settings=settings, dress=mysql, releases=releases)


def regions(*names):
    return tuple({"region": name} for name in names)


KINDS = {
    "complex_key_of_one_field": Kind(key_generator("Complex") | BUCKETS, releases=ALL),
    "buckets_of_part_of_the_key": Kind(
        BUCKETS | {"hoodie.bucket.index.hash.field": "id", "hoodie.bucket.index.num.buckets": "4"},
        {"key": "id,at,price,day"},
        {"at": pa.timestamp("us", "UTC"), "price": pa.decimal128(9, 2), "day": pa.date32()},
        tuple({"at": MOMENT.replace(day=n), "price": Decimal(n) / 2, "day": date(2026, 3, n * n)} for n in (1, 2, 5)),
    ),
    "times_as_text": Kind(
        {"hoodie.datasource.write.keygenerator.consistent.logical.timestamp.enabled": "true"},
        {"key": "id,at", "type": COPY_ON_WRITE},
        {"at": pa.timestamp("us", "UTC")},
        ({"at": MOMENT}, {"at": MOMENT.replace(microsecond=0)}),
    ),
    "escaped_folders": Kind(URL_ENCODED, places=regions("north/east", "north", "5%", "<a>", None)),
    "unescaped_folders": Kind(HIVE_STYLE, places=regions("north/east", "north", "south/west", "5%", "<a>", None)),
    "null_date": Kind(
        settings={"partition_by": "day"},
        columns={"day": pa.date32()},
        places=({"day": date(2026, 3, 1)}, {"day": None}),
    ),
    "dropped_columns": Kind(DROP_PARTITION_COLUMNS | HIVE_STYLE),
    "folders_from_text": Kind(
        key_generator("Custom") | DAYS_FROM_TEXT | HIVE_STYLE,
        {"partition_by": "region:SIMPLE,placed:TIMESTAMP", "type": COPY_ON_WRITE},
        {"placed": pa.string()},
        ({"placed": "2026-03-01 10:30"}, {"placed": "2026-04-02 23:59"}, {"placed": None}),
        tells=True,
    ),
    "folders_from_numbers": Kind(
        key_generator("TimestampBased")
        | {
            f"{TIME_BASED}timestamp.type": "EPOCHMILLISECONDS",
            f"{TIME_BASED}output.dateformat": "yyyy-M-dd'T'hh",
            f"{TIME_BASED}timezone": "GMT+8:00",
        },
        {"partition_by": "placed"},
        {"placed": pa.int64()},
        ({"placed": 1772407800000}, {"placed": 1772424000000}),
    ),
    "global_index": Kind(
        {"hoodie.index.type": "GLOBAL_BLOOM"}, {"type": COPY_ON_WRITE}, tells=True, more=(row("f0", 20, "asia"),)
    ),
    "latest_write_wins": Kind(
        settings={"merge": payload("OverwriteWithLatestAvroPayload"), "type": COPY_ON_WRITE},
        releases=(V6,),
        tells=True,
    ),
    "partial_updates": Kind(settings={"merge": payload("PartialUpdateAvroPayload")}, releases=(V6, V9)),
    "dms": Kind(
        settings={"merge": payload("AWSDmsAvroPayload"), "columns": PLAIN_COLUMNS | {"Op": pa.string()}},
        dress=lambda row: row | {"Op": "D" if row["_hoodie_is_deleted"] else "U"},
        releases=(V6,),
    ),
    "postgres": Kind(
        settings={
            "merge": payload("debezium.PostgresDebeziumAvroPayload"),
            "ordering": "_event_lsn",
            "columns": PLAIN_COLUMNS | {"_change_operation_type": pa.string(), "_event_lsn": pa.int64()},
        },
        dress=postgres,
        releases=(V6, V9),
    ),
    "mysql": of_mysql("_event_bin_file,_event_pos", (V9,)),
    "mysql_by_sequence": of_mysql("_event_seq", (V6, V8)),
}
SAMPLE = (V9, "complex_key_of_one_field")


def changes(n, place):
    """An update, a late row, a delete, a new key, one that comes twice, and an update that lacks a value."""
    return [
        *(row(f"a{n}", 30, **place), row(f"b{n}", 5, **place), deletion(f"c{n}", 20, **place)),
        *(row(f"new{n}", 20, **place), row(f"d{n}", 25, **place), row(f"d{n}", 15, **place)),
        row(f"e{n}", 20, status=None, **place),
    ]


def found_by(judge, path):
    rows = judge.read(path, meta=True)
    buckets = [name[:8] if name.startswith("0000000") else "" for name in rows["_hoodie_file_name"].to_pylist()]
    rows = rows.drop_columns(["_hoodie_commit_time", "_hoodie_commit_seqno", "_hoodie_file_name"])
    return canonical(rows.append_column("bucket", pa.array(buckets)))


@pytest.mark.parametrize(
    ("judge", "name"),
    [
        pytest.param(release, name, marks=[] if (release, name) == SAMPLE else [full])
        for release in ALL
        for name, kind in KINDS.items()
        if release in kind.releases
    ],
    indirect=["judge"],
)
def test_our_writes_are_those_that_spark_would_have_made(judge, name, tmp_path):
    kind = KINDS[name]
    settings = {"columns": COLUMNS | kind.columns} | kind.settings
    theirs, ours = (SparkTable(judge, tmp_path / "orders" / side, kind.options, **settings) for side in ("a", "b"))
    places = list(enumerate(kind.places))
    theirs.insert(*(kind.dress(row(f"{id}{n}", 10, **place)) for n, place in places for id in "abcdefghijkl"))
    shutil.copytree(theirs.path, ours.path)
    batch = [kind.dress(each) for each in (*(each for place in places for each in changes(*place)), *kind.more)]

    theirs.upsert(*batch)
    index = None if "hoodie.index.type" in ours.options else LOCAL_INDEX
    lw.adopt(ours.path, options=(index or {}) | ours.options if kind.tells else index)
    table = lw.Table.open(ours.path)
    table.upsert(pa.Table.from_pylist(batch, pa.schema(ours.columns)))

    expected = found_by(judge, theirs.path)
    assert found_by(judge, ours.path) == expected
    if table.contract.type == "merge_on_read":
        table.maintenance.compact()
    # The way back: Spark finds the keys that we added.
    ours.upsert(*(kind.dress(row(f"new{n}", 20, **place)) for n, place in places))
    assert found_by(judge, ours.path) == expected


@full
@pytest.mark.parametrize("type", [MERGE_ON_READ, COPY_ON_WRITE])
def test_a_stored_row_with_no_ordering_value_loses(spark, type, tmp_path):
    theirs = SparkTable(spark, tmp_path / "orders" / "a", type=type)
    theirs.write("bulk_insert", [row("3", 1, status="x") | {"seq": None}, row("4", 1, status="z")])
    lw.adopt(theirs.path, options=LOCAL_INDEX)

    lw.Table.open(theirs.path).upsert(pa.Table.from_pylist([row("3", 1, status="y")], pa.schema(COLUMNS)))

    assert sorted(spark.read(theirs.path)["status"].to_pylist()) == ["y", "z"]


@full
def test_a_write_beside_a_killed_rewrite_of_a_row_with_no_ordering_value(spark, tmp_path):
    theirs = SparkTable(spark, tmp_path / "orders" / "a", type=MERGE_ON_READ)
    large = random.Random(0).randbytes(9 * 2**20).hex()
    theirs.write("bulk_insert", [row("3", 1, status="x") | {"seq": None}, row("4", 1, status=large)])
    lw.adopt(theirs.path, options=LOCAL_INDEX)
    table = lw.Table.open(theirs.path)
    pq.write_table(pa.Table.from_pylist([row("3", 1, status="dead")], pa.schema(COLUMNS)), tmp_path / "dead")
    run_and_kill_before_commit(table, f"import pyarrow.parquet as pq; table.upsert(pq.read_table('{tmp_path}/dead'))")

    table.upsert(pa.Table.from_pylist([row("4", 2, status="y")], pa.schema(COLUMNS)))

    assert sorted(status[:4] for status in spark.read(theirs.path)["status"].to_pylist()) == ["x", "y"]


@full
@pytest.mark.parametrize("judge", [V8, V9], indirect=True)
def test_a_schema_of_hudi_streamers_keeps_its_milliseconds_and_names(judge, tmp_path):
    """Spark's own writer cannot make such a schema, so the empty table is made by hand. Hudi 0.15 misreads its logs."""
    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    place = {"type": "record", "name": "Place", "fields": [{"name": "city", "type": "string"}]}
    fields = {"id": "string", "at": {"type": "long", "logicalType": "timestamp-millis"}, "price": price, "place": place}
    version = RELEASES[judge.release].table_version
    by_payload = {"hoodie.compaction.payload.class": f"{MODEL}.DefaultHoodieRecordPayload"} if version < 9 else {}
    path = foreign_table(tmp_path, avro_record(**fields), (), by_payload, version=version, ordering="at")
    lw.adopt(path)
    table = lw.Table.open(path)
    first = {"id": "a", "at": MOMENT, "price": Decimal("1.50"), "place": {"city": "Graz"}}
    second = first | {"at": MOMENT.replace(second=1), "price": Decimal("-2.25"), "note": "new"}

    table.upsert(pa.Table.from_pylist([first]))
    table.upsert(pa.Table.from_pylist([second]))

    assert judge.read(path).to_pylist() == [second]
    table.maintenance.compact()
    assert judge.read(path).to_pylist() == [second]


@full
def test_a_newer_hudi_keeps_the_bare_keys_of_our_older_table(spark, tmp_path):
    given = pa.Table.from_pylist([row("7", 1)], pa.schema(PLAIN_COLUMNS))
    table = lw.Table.create(
        tmp_path, given.schema, key="id", ordering="seq", partition_by=["region", "amount"], version=8
    )
    table.upsert(given)

    spark.write(tmp_path, given)

    assert spark.read(tmp_path, meta=True)["_hoodie_record_key"].to_pylist() == ["7"]


@full
@pytest.mark.parametrize("ordering", [["status"], ["status", "seq"]])
def test_each_row_of_a_log_is_ordered_by_its_own_text(spark, tmp_path, ordering):
    schema = pa.schema(PLAIN_COLUMNS)
    table = lw.Table.create(tmp_path, schema, key="id", ordering=ordering, type="merge_on_read")
    table.upsert(pa.Table.from_pylist([row(id, 1, status="m") for id in "abcd"], schema))

    changes = [row(id, 2, status=status) for id, status in zip("abcd", "zaza", strict=True)]
    table.upsert(pa.Table.from_pylist(changes, schema))

    assert spark.read(tmp_path).sort_by("id")["status"].to_pylist() == list("zmzm")
