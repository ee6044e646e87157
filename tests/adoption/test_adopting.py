"""Adoption, on tables laid down by hand. Spark judges the same kinds in tests/spark."""

import json
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.config.conventions import TimeFolders
from lakewright.format import layout
from lakewright.schema.joda import time_folders
from lakewright.snapshot.snapshot import Snapshot
from lakewright.storage import open_storage
from tests.support.foreign import LOCAL_INDEX, MODEL, avro_record, foreign_commit, foreign_table, payload, properties_of
from tests.support.tables import files_in, state

COLUMNS = pa.schema({"id": pa.int64(), "seq": pa.int64(), "value": pa.string(), "region": pa.string()})
COMPLEX = {"hoodie.table.keygenerator.type": "COMPLEX"}
PLACE = ["_hoodie_record_key", "_hoodie_partition_path"]
both_types = pytest.mark.parametrize("type", ["COPY_ON_WRITE", "MERGE_ON_READ"])


def row(id, seq=1, value="a", region="eu", **more):
    return {"id": id, "seq": seq, "value": value, "region": region, **more}


def rows(*given, schema=COLUMNS):
    return pa.Table.from_pylist(list(given), schema)


def stored(*ids, region="eu"):
    return [(str(id), region, row(id, region=region)) for id in ids]


def regional(folder, rows=(), values=None, **settings):
    return foreign_table(folder, COLUMNS, rows, values, partition_by="region", **settings)


def adopted(path, **settings):
    """Adopt a table. Where its rows are too few to tell, the answer is that keys are unique in their partition."""
    try:
        lw.adopt(path, **settings)
    except lw.UnsupportedTableError as refusal:
        if "too few partitions" not in str(refusal):
            raise
        lw.adopt(path, **settings | {"options": LOCAL_INDEX | settings.get("options", {})})
    return lw.Table.open(path)


def assert_only_services_run(path, reason, **settings):
    before = properties_of(path)
    with pytest.raises(lw.UnsupportedTableError, match=reason):
        lw.adopt(path, **settings)
    assert properties_of(path) == before

    table = adopted(path, services_only=True, **settings)
    kept = state(table, [*PLACE, "seq"])
    with pytest.raises(lw.UnsupportedTableError, match="only run the services"):
        table.upsert(table.schema.empty_table())
    return table, kept


def test_a_dry_run_writes_nothing_and_a_second_adoption_changes_nothing(tmp_path):
    path = regional(tmp_path, stored(1) + stored(2, region="us"), {"hoodie.metadata.enable": "true"}, version=6)
    table, checksum = lw.Table.open(path), path / ".hoodie/.hoodie.properties.crc"
    checksum.write_bytes(b"crc")
    before, files = properties_of(path), files_in(table)

    planned = lw.adopt(path, dry_run=True)
    assert files_in(table) == files
    with pytest.raises(lw.UnsupportedTableError, match="lakewright adopt"):
        table.upsert(rows(row(1)))

    assert lw.adopt(path) == planned
    assert properties_of(path) == before | planned.properties
    assert not before.keys() & planned.properties.keys()
    assert all(any(name in line for line in planned.changes) for name in planned.properties if "lakew" not in name)
    assert not checksum.exists()
    files = files_in(table)
    assert not lw.adopt(path).properties
    assert files_in(table) == files


def test_adoption_goes_on_from_the_backup_that_a_crash_left(tmp_path):
    path = regional(tmp_path, stored(1))
    (path / layout.PROPERTIES).rename(path / f"{layout.PROPERTIES}.backup")

    adopted(path).upsert(rows(row(2)))

    assert [each.name for each in path.glob(".hoodie/hoodie.prop*")] == ["hoodie.properties"]


@pytest.mark.parametrize(("version", "spelling"), [(6, "id:{}"), (6, "{}"), (9, "id:{}"), (9, "{}")])
def test_keys_are_spelt_as_the_stored_ones_whatever_the_version(tmp_path, version, spelling):
    path = regional(tmp_path, [(spelling.format(7), "eu", row(7))], COMPLEX, version=version)
    table = adopted(path)

    table.upsert(rows(row(7, 2)))
    assert state(table, ["_hoodie_record_key", "seq"]) == [(spelling.format(7), 2)]
    table.delete(rows(row(7, 3)))
    assert state(table) == []
    assert not lw.adopt(path).properties


@pytest.mark.parametrize(("version", "key"), [(6, "7"), (8, "7"), (9, "id:7")])
def test_our_own_table_spells_one_key_beside_two_partition_columns_as_its_version_does(tmp_path, version, key):
    table = lw.Table.create(tmp_path, COLUMNS, key="id", partition_by=["region", "value"], version=version)
    table.upsert(rows(row(7)))

    assert state(table, ["_hoodie_record_key"]) == [(key,)]


@pytest.mark.parametrize(
    ("given", "values", "reason"),
    [
        ([("id:1", "eu", row(1)), ("2", "eu", row(2), "a1b2c3d4")], COMPLEX, "keys are spelt in more than one way"),
        ([("1", "eu", row(1)), ("1", "eu", row(1, 2), "a1b2c3d4")], {}, "key '1' more than once in eu"),
        ([("1", "EU", row(1)), ("2", "EU", row(2), "a1b2c3d4")], {}, "folder 'EU' where that row's columns give 'eu'"),
        (
            [("x_0_0", "eu", row(1)), ("x_0_1", "eu", row(1), "a1b2c3d4")],
            {"hoodie.table.recordkey.fields": ""},
            "no key columns",
        ),
    ],
)
def test_a_table_whose_rows_we_would_get_wrong_is_adopted_for_services_alone(tmp_path, given, values, reason):
    table, kept = assert_only_services_run(regional(tmp_path, given, values), reason)

    table.maintenance.cluster()
    table.maintenance.clean(retain_versions=1)

    assert len(table.file_slices()) == 1
    assert state(table, [*PLACE, "seq"]) == kept
    table.delete_partitions([given[0][1]])
    assert state(table) == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"hoodie.datasource.write.keygenerator.class": "com.shop.SimpleKeys"}, "com.shop.SimpleKeys"),
        ({"hoodie.index.type": "HBASE"}, "lies outside the table"),
        ({"hoodie.index.type": "GLOBAL_BLOOM"}, "'1' is in several partitions"),
        ({"hoodie.index.type": "BUCKET"}, "not in the buckets"),
    ],
)
def test_options_that_we_cannot_follow_leave_only_services(tmp_path, options, reason):
    assert_only_services_run(regional(tmp_path, stored(1) + stored(1, region="us")), reason, options=options)


@pytest.mark.parametrize(
    ("values", "file", "column", "reason"),
    [
        ({"hoodie.table.cdc.enabled": "true"}, None, "long", "change logs"),
        ({"hoodie.populate.meta.fields": "false"}, None, "long", "no meta columns"),
        ({}, ".schema/1.schemacommit", "long", "columns have ids"),
        ({}, ".bucket_index/consistent_hashing_metadata/eu/0.hashing_meta", "long", "buckets split"),
        ({}, None, {"type": "array", "items": {"type": "enum", "name": "E", "symbols": ["A"]}}, "'seq' holds .* enum"),
    ],
)
def test_a_table_that_even_services_would_harm_is_refused(tmp_path, values, file, column, reason):
    path = foreign_table(tmp_path, avro_record(id="long", seq=column), (), values)
    if file:
        (path / ".hoodie" / file).parent.mkdir(parents=True)
        (path / ".hoodie" / file).touch()

    with pytest.raises(lw.UnsupportedTableError, match=f"cannot be adopted: .*{reason}"):
        lw.adopt(path, services_only=True)


def test_another_tables_options_are_refused(tmp_path):
    with pytest.raises(lw.ConfigError, match=r"recordkey\.field=uuid"):
        lw.adopt(regional(tmp_path), options={"hoodie.datasource.write.recordkey.field": "uuid"})


@pytest.mark.parametrize(
    ("values", "options", "regions"),
    [
        ({}, LOCAL_INDEX, ["eu", "us"]),
        ({}, {"hoodie.index.type": "GLOBAL_BLOOM"}, ["us"]),
        ({"hoodie.table.metadata.partitions": "record_index"}, {}, ["us"]),
    ],
)
def test_a_key_moves_only_under_a_global_index(tmp_path, values, options, regions):
    path = regional(tmp_path, stored(1), values)
    table = adopted(path, options=options)

    table.upsert(rows(row(1, 2, region="us")))

    assert state(table, ["region"]) == [(region,) for region in regions]
    assert lw.adopt(path).contract == table.contract


@pytest.mark.parametrize(
    ("in_us", "scope", "after"),
    [(2, "table", [(1, "ap"), (2, "us")]), (1, "partition", [(1, "ap"), (1, "eu"), (1, "us")])],
)
def test_where_a_key_is_unique_is_learnt_from_the_keys(tmp_path, in_us, scope, after):
    path = regional(tmp_path, stored(1) + stored(in_us, region="us"))
    assert lw.adopt(path).contract.key_scope == scope

    lw.Table.open(path).upsert(rows(row(1, 2, region="ap")))
    assert state(lw.Table.open(path), ["id", "region"]) == after
    assert not lw.adopt(path).properties


@pytest.mark.parametrize(("index", "scope"), [("GLOBAL_SIMPLE", "table"), ("SIMPLE", "partition")])
def test_adoption_asks_where_a_key_is_unique_if_the_keys_cannot_tell(tmp_path, index, scope):
    path = regional(tmp_path, stored(1, 2))
    with pytest.raises(lw.UnsupportedTableError, match=r"--option hoodie\.index\.type=GLOBAL_SIMPLE .* or SIMPLE"):
        lw.adopt(path)
    assert lw.adopt(path, options={"hoodie.index.type": index}).contract.key_scope == scope


def java_bucket(text, count):
    code = 0
    for character in text:
        code = code * 31 + ord(character)
    return ((31 + code) & 0x7FFFFFFF) % count


def test_buckets_and_their_hashed_columns_are_learnt_from_where_keys_lie(tmp_path):
    given = [(f"id:{n},value:a", "eu", row(n), f"{java_bucket(str(n), 12):08}") for n in range(95, 125)]
    table = adopted(regional(tmp_path, given, key="id,value", type="COPY_ON_WRITE"))

    table.upsert(rows(*(row(n, value="b") for n in range(500, 510))))

    assert table.contract.buckets == 12
    assert all(int(name[:8]) == java_bucket(str(id), 12) for id, name in state(table, ["id", "_hoodie_file_name"]))


def test_too_few_keys_to_count_the_buckets_by_are_not_guessed_from(tmp_path):
    path = regional(tmp_path, [("1", "eu", row(1), f"{java_bucket('1', 8):08}")])
    with pytest.raises(lw.UnsupportedTableError, match=r"give hoodie\.bucket\.index\.num\.buckets"):
        lw.adopt(path)

    assert lw.adopt(path, options={"hoodie.bucket.index.num.buckets": 8}).contract.buckets == 8


@both_types
def test_a_stored_row_with_no_ordering_value_loses(tmp_path, type):
    table = adopted(regional(tmp_path, [("3", "eu", row(3, None, "x")), *stored(4)], type=type))
    table.upsert(rows(row(4, 2, "logged")))

    table.upsert(rows(row(3, 1, "y")))

    # Spark fails on a log that meets the null, so the change is in the base file.
    assert state(table, ["id", "value"], view="read_optimized") == [(3, "y"), (4, "logged")]


@pytest.mark.parametrize(
    ("escaped", "folders"),
    [("true", ["north%2Feast", "north", "5%25", "<a>"]), ("false", ["north/east", "north", "5%", "<a>"])],
)
def test_a_slash_in_a_partition_value_is_escaped_only_if_the_table_does_so(tmp_path, escaped, folders):
    table = adopted(regional(tmp_path, (), {"hoodie.datasource.write.partitionpath.urlencode": escaped}))
    regions = ["north/east", "north", "5%", "<a>"]

    for seq in (1, 2):
        table.upsert(rows(*(row(n, seq, region=region) for n, region in enumerate(regions))))

    found = state(table, ["id", "seq", "region", "_hoodie_partition_path"])
    assert found == [(n, 2, regions[n], folders[n]) for n in range(4)]
    assert state(table, ["id"], where="region = 'north/east'") == [(0,)]


@pytest.mark.parametrize("region", ["..", "a/../../b", "/etc", "a/", ".hoodie", "a\0b"])
def test_a_partition_value_that_is_no_safe_path_is_refused(tmp_path, region):
    table = adopted(regional(tmp_path))

    with pytest.raises(lw.DataError, match="no safe one"):
        table.upsert(rows(row(1, region=region)))


def test_a_null_date_goes_to_the_null_partition(tmp_path):
    schema = COLUMNS.set(3, pa.field("region", pa.date32()))
    given = [
        ("1", "2026-03-01", row(1, region=date(2026, 3, 1))),
        ("2", "__HIVE_DEFAULT_PARTITION__", row(2, 1, "a", None)),
    ]
    table = adopted(foreign_table(tmp_path, schema, given, partition_by="region"))

    table.upsert(rows(row(2, 2, region=None), schema=schema))
    assert state(table, ["id", "seq", "region"]) == [(1, 1, date(2026, 3, 1)), (2, 2, None)]
    table.delete(rows(row(2, 3, region=None), schema=schema))
    assert state(table) == [(1, 1)]


@pytest.mark.parametrize(
    ("value", "rule", "folder"),
    [
        ("2026-03-01T23:30:00.120-05:00", {"pattern": "yyyy/MM/dd/HH"}, "2026/03/01/23"),
        ("2026-03-01T23:30:00.120-0500", {"pattern": "yyyy/MM/dd/HH", "zone": "UTC"}, "2026/03/02/04"),
        ("2026-03-01T23:30:00.120Z", {"pattern": "'d='yyMMdd", "zone": "Asia/Tokyo"}, "d=260302"),
        ("1/3/2026", {"pattern": "MMM d", "input_zone": "GMT+8:00", "zone": "UTC"}, "Feb 28"),
        (None, {"pattern": "yyyy-MM-dd hh"}, "1970-01-01 12"),
        (1772407800, {"pattern": "xxxx-'W'ww", "tick_ns": 10**9}, "2026-W09"),
        (date(2026, 3, 1), {"pattern": "yyyy/DDD", "tick_ns": 86400 * 10**9}, "2026/060"),
    ],
)
def test_folders_of_the_timestamp_key_generator(value, rule, folder):
    rule = TimeFolders(input_patterns=("yyyy-MM-dd'T'HH:mm:ss.SSSZ", "dd/MM/yyyy"), **rule)

    assert time_folders(pa.array([value], None if value else pa.string()), rule).to_pylist() == [folder]


def test_the_unit_of_a_time_partition_is_learnt_where_the_table_omits_it(tmp_path):
    values = {"hoodie.table.keygenerator.type": "TIMESTAMP", "hoodie.keygen.timebased.output.dateformat": "yyyy/MM"}
    given = [("1", "2026/03", row(1, 1772407800000))]
    table = adopted(foreign_table(tmp_path, COLUMNS, given, values, partition_by="seq", ordering="id"))

    table.upsert(rows(row(2, 1750000000123)))

    assert state(table, ["seq", "_hoodie_partition_path"]) == [(1750000000123, "2025/06"), (1772407800000, "2026/03")]


@pytest.mark.parametrize("version", [6, 9])
def test_the_schema_keeps_its_milliseconds_names_and_defaults_as_it_grows(tmp_path, version):
    place = {
        "type": "record",
        "name": "Place",
        "fields": [{"name": "city", "type": ["string", "null"], "default": "?"}],
    }
    schema = avro_record(id="long", seq={"type": "long", "logicalType": "timestamp-millis"}, place=place)
    table = adopted(path := foreign_table(tmp_path, schema, version=version))
    first = datetime(2025, 6, 15, 15, 6, 40, 123000, tzinfo=UTC)
    later = {"id": 1, "seq": first.replace(second=41), "place": {"city": "Graz", "zip": 8010}}

    table.upsert(pa.Table.from_pylist([{"id": 1, "seq": first, "place": {"city": "Linz"}}]))
    table.upsert(pa.Table.from_pylist([later]))

    assert table.scan().to_arrow().to_pylist() == [later]
    table.maintenance.compact()
    assert table.scan().to_arrow().to_pylist() == [later]
    place["fields"].append({"name": "zip", "type": ["null", "long"], "default": None})
    assert json.loads(Snapshot.load(open_storage(path, None)).avro_schema) == schema
    with pytest.raises(lw.DataError, match="cannot hold exactly"):
        table.upsert(pa.Table.from_pylist([later | {"seq": first.replace(microsecond=1)}]))


def test_where_the_latest_write_wins_the_ordering_still_settles_one_batch(tmp_path):
    path = regional(tmp_path, [("1", "eu", row(1, 9))], version=6, type="COPY_ON_WRITE")
    table = adopted(path, options={"hoodie.datasource.write.payload.class": f"{MODEL}.OverwriteWithLatestAvroPayload"})

    table.upsert(rows(row(1, 4), row(1, 3)))

    assert state(table) == [(1, 4)]


@both_types
def test_under_the_partial_payload_a_late_row_fills_gaps(tmp_path, type):
    given = [("1", "eu", row(1, 9, None)), ("2", "eu", row(2, 1, "kept"))]
    table = adopted(regional(tmp_path, given, payload("PartialUpdateAvroPayload"), version=6, type=type))

    table.upsert(rows(row(1, 4, "late"), row(2, 4, None)))

    assert state(table, ["id", "seq", "value"]) == [(1, 9, "late"), (2, 4, "kept")]


def test_under_the_dms_payload_an_operation_deletes(tmp_path):
    schema = COLUMNS.append(pa.field("Op", pa.string()))
    given = [("1", "", row(1)), ("2", "", row(2))]
    table = adopted(
        foreign_table(tmp_path, schema, given, payload("AWSDmsAvroPayload"), version=6, type="COPY_ON_WRITE")
    )

    table.upsert(rows(row(1, None, Op="D"), row(2, 2, Op="U"), row(3, 2, Op="D"), schema=schema))

    assert state(table) == [(2, 2)]
    table.upsert(rows(row(2, 9, Op="U"), row(2, None, Op="D"), row(2, 1, Op="I"), schema=schema))
    assert state(table) == [(2, 1)]


def test_tombstones_follow_a_migration_into_our_own_folders(tmp_path):
    table = adopted(regional(tmp_path, stored(1, 2, region="a:b")))
    table.delete(rows(row(1, 9, region="a:b")))

    table.migrate(tmp_path / "copy")
    copy = lw.Table.open(tmp_path / "copy")
    copy.upsert(rows(row(1, 5, region="a:b")))

    assert state(copy, PLACE) == [("2", "region=a%3Ab")]


def test_writes_stop_when_another_engine_has_upgraded_the_table_or_given_its_columns_ids(tmp_path):
    table = adopted(path := regional(tmp_path, stored(1), version=8))
    properties = path / layout.PROPERTIES
    properties.write_text(properties.read_text().replace("hoodie.table.version=8", "hoodie.table.version=9"))
    with pytest.raises(lw.UnsupportedTableError, match="adopt` again"):
        table.upsert(rows(row(2)))
    adopted(path).upsert(rows(row(2)))

    ids = {"schema": properties_of(path)["hoodie.table.create.schema"], "latest_schema": '{"fields": []}'}
    foreign_commit(path, str(int(table.history()[-1].last_time) + 1), ids)
    with pytest.raises(lw.UnsupportedTableError, match="ids"):
        table.upsert(rows(row(3)))


def test_under_a_global_index_some_rows_may_lie_in_their_first_folder_but_not_all(tmp_path):
    style = {
        f"hoodie.datasource.write.{name}": "false" for name in ("hive_style_partitioning", "partitionpath.urlencode")
    }
    stray, options = [("9", "us", row(9))], {"hoodie.index.type": "RECORD_INDEX"}

    table = adopted(regional(tmp_path / "some", stored(1) + stray, style), options=options)
    table.upsert(rows(row(9, 2)))
    assert state(table, PLACE) == [("1", "eu"), ("9", "eu")]
    with pytest.raises(lw.UnsupportedTableError, match="folder 'us'"):
        lw.adopt(regional(tmp_path / "all", stray, style), options=options)


def test_an_option_that_the_job_sets_is_left_to_it_since_spark_refuses_a_second_value(tmp_path):
    own = {"hoodie.write.lock.provider": "org.apache.hudi.aws.transaction.lock.DynamoDBBasedLockProvider"}
    path = regional(tmp_path)

    notes = lw.adopt(path, options=own | LOCAL_INDEX | {"hoodie.clean.failed.writes.policy": "LAZY"}).notes
    lw.adopt(path)

    assert not {*own, "hoodie.cleaner.policy.failed.writes"} & properties_of(path).keys()
    assert "hoodie.write.auto.upgrade" in properties_of(path)
    assert any("shares no lock" in note for note in notes)
