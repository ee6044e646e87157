"""Parquet, ORC and Avro files give the values that their writers meant, in batches of a bounded size."""

import io
import json
import uuid
import zipfile
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import SimpleNamespace

import fastavro
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import dataset, orc

from lakewright.errors import DataError
from lakewright.execution import batch_size
from lakewright.execution.sql import Workspace
from lakewright.schema import decoding
from lakewright.sources.codecs.registry import CODECS
from lakewright.write.arrow_input import ArrowInput
from tests.ingest.conftest import Shop

SPARK, DAY = "org.apache.spark.", 86_400_000_000
UUID = uuid.UUID("0a1b2c3d-4e5f-4071-8293-a4b5c6d7e8f9")
# Spark writes these days for these dates in its legacy calendar.
LEGACY_DAYS = {
    -719_164: date(1, 1, 1),
    -682_945: date(100, 3, 1),
    -141_428: date(1582, 10, 4),
    -141_427: date(1582, 10, 15),
    0: date(1970, 1, 1),
}


@pytest.fixture
def shop(tmp_path):
    (shop := Shop(tmp_path)).configure(ordering=None)
    return shop


def parquet(columns, notes=None, **options):
    table = pa.table(columns)
    with pq.ParquetWriter(file := io.BytesIO(), table.schema, **options) as writer:
        writer.write(table)
        writer.add_key_value_metadata({SPARK + name: value for name, value in (notes or {}).items()})
    return file.getvalue()


def orc_file(columns, **options):
    orc.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def avro(fields, records, **options):
    schema = {"type": "record", "name": "row", "fields": [{"name": n, "type": t} for n, t in fields.items()]}
    fastavro.writer(file := io.BytesIO(), schema, records, **options)
    return file.getvalue()


def ingested(shop, name, content):
    shop.put(f"changes/{name}", content)
    shop.ingest()
    return shop.rows()


@pytest.mark.parametrize("notes", [{"legacyDateTime": ""}, {"version": "2.4.8"}])
def test_dates_and_times_in_sparks_legacy_calendar_keep_their_names(shop, notes):
    days = pa.array([*LEGACY_DAYS, None], pa.date32())
    times = pa.array([*(day * DAY + 1 for day in LEGACY_DAYS), None], pa.timestamp("us", "UTC"))
    columns = {"id": range(6), "day": days, "at": times, "box": pa.StructArray.from_arrays([days], ["day"])}
    ingested(shop, "a.parquet", parquet(columns, notes))
    assert shop.column("day") == [box["day"] for box in shop.column("box")] == [*LEGACY_DAYS.values(), None]
    assert shop.column("at") == [*(datetime.combine(d, time(microsecond=1), UTC) for d in LEGACY_DAYS.values()), None]


def test_a_file_in_the_gregorian_calendar_is_left_as_it_is(shop):
    content = parquet({"id": [1], "day": [date(1, 1, 1)]}, {"version": "3.5.6"})
    assert ingested(shop, "a.parquet", content) == [(1, date(1, 1, 1))]


def test_a_legacy_int96_time_is_converted_in_the_zone_that_it_was_written_in(shop):
    # Spark 4.0.1 writes the first for midnight of 1 January 1 in Los Angeles, and reads it back as the second.
    written, read = -62_135_740_800_000_000, -62_135_568_422_000_000
    columns = {"id": [1], "at": pa.array([written], pa.timestamp("us"))}
    notes = {"version": "4.0.1", "legacyINT96": "", "timeZone": "America/Los_Angeles"}
    ingested(shop, "a.parquet", parquet(columns, notes, use_deprecated_int96_timestamps=True, store_schema=False))
    assert shop.table.scan().to_arrow()["at"][0].value == read


def test_an_avro_file_in_sparks_legacy_calendar_keeps_its_dates(shop):
    fields = {"id": "long", "day": {"type": "int", "logicalType": "date"}}
    content = avro(fields, [{"id": 1, "day": -719_164}], metadata={f"{SPARK}legacyDateTime": ""})
    assert ingested(shop, "a.avro", content) == [(1, date(1, 1, 1))]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([1.5, None], pa.float16()), 1.5),
        (pa.array([UUID.bytes, None], pa.uuid()), str(UUID)),
        (pa.array([time(0, 1, 2, 3_000), None], pa.time32("ms")), 62_003_000),
        (pa.array([time(0, 1, 2, 3), None], pa.time64("ns")), 62_000_003),
        (pa.array([[time(0, 0, 1)], None]), [1_000_000]),
        (pa.array([timedelta(seconds=2), None], pa.duration("s")), 2_000_000),
        (pa.array([Decimal(10**40), None], pa.decimal256(50, 0)), str(10**40)),
        (pa.array([{7: "a"}, None], pa.map_(pa.int32(), pa.string())), [("7", "a")]),
        (pa.array([{b"k": 1}, None], pa.map_(pa.binary(), pa.int32())), [("k", 1)]),
        (pa.array([[UUID.bytes], None], pa.list_(pa.binary(16))).cast(pa.list_(pa.uuid())), [str(UUID)]),
        (pa.array(["a", None]).dictionary_encode(), "a"),
    ],
)
def test_a_parquet_type_that_hudi_lacks_is_stored_in_a_plain_one(shop, values, expected):
    assert ingested(shop, "a.parquet", parquet({"id": [1, 2], "v": values})) == [(1, expected), (2, None)]


def test_a_uuid_is_the_same_key_in_parquet_and_in_csv(shop):
    ingested(shop, "a.parquet", parquet({"id": pa.array([UUID.bytes], pa.uuid()), "v": ["old"]}))
    assert ingested(shop, "b.csv", f"id,v\n{UUID},new\n") == [(str(UUID), "new")]


def test_a_table_that_holds_uuids_as_bytes_and_times_as_text_goes_on_so(shop):
    ingested(shop, "a.parquet", parquet({"id": [1], "u": [b"x"], "t": ["noon"]}))
    columns = {"id": [2], "u": pa.array([UUID.bytes], pa.uuid()), "t": pa.array([time(1, 2, 3)], pa.time32("ms"))}
    assert ingested(shop, "b.parquet", parquet(columns))[1] == (2, UUID.bytes, "01:02:03.000")


def test_a_transform_that_names_a_time_gets_it_as_a_time(shop):
    content = parquet({"id": [1], "opens": pa.array([3_600 * 10**9 + 1], pa.time64("ns"))})
    with pytest.raises(DataError, match=r"'opens' has a time that is finer than a microsecond"):
        ingested(shop, "a.parquet", content)
    shop.configure(ordering=None, drops={"transform": "SELECT id, opens::VARCHAR AS opens FROM source"})
    assert ingested(shop, "a.parquet", content) == [(1, "01:00:00.000000001")]


def test_parquet_text_that_is_not_utf8_is_refused(shop):
    with pytest.raises(DataError, match="column 'v' has text that is not UTF-8"):
        ingested(shop, "a.parquet", parquet({"id": [1], "v": pa.array([b"\xff"]).view(pa.string())}))


def test_an_orc_file_keeps_its_types(shop):
    row = {
        "id": 1,
        "day": date(1, 1, 1),
        "price": Decimal("1.50"),
        "box": {"tags": ["a"]},
        "at": datetime.fromisoformat("2026-03-01"),
    }
    shop.put("changes/empty.orc", orc_file(pa.Table.from_pylist([row])[:0]))
    assert ingested(shop, "a.orc", orc_file(pa.Table.from_pylist([row]))) == [tuple(row.values())]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (orc_file({"id": [1]})[:-5], "not a whole ORC file"),
        (orc_file({"id": [1], "at": [datetime(9999, 12, 31, tzinfo=UTC)]}), "outside the years 1678 to 2261"),
    ],
    ids=["cut", "far"],
)
def test_an_orc_file_that_cannot_be_read_says_why(shop, content, message):
    with pytest.raises(DataError, match=message):
        ingested(shop, "a.orc", content)


def workbook():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
        archive.writestr("xl/worksheets/sheet1.xml", "<worksheet/>")
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv", "a.json", "a.parquet", "a"])
@pytest.mark.parametrize("content", [workbook(), b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0"], ids=["xlsx", "xls"])
def test_a_workbook_is_refused_under_any_name(shop, name, content):
    with pytest.raises(DataError, match=r"workbook\. Save its sheet as CSV"):
        ingested(shop, name, content)


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (parquet({"id": [1]}), ".parquet"),
        (orc_file({"id": [1]}), ".orc"),
        (avro({"id": "long"}, [{"id": 1}]), ".avro"),
        (pa.compress(b"id\n1\n", "gzip", asbytes=True), ".gz"),
    ],
    ids=range(4),
)
def test_a_file_under_a_wrong_suffix_is_told_its_own(shop, content, suffix):
    with pytest.raises(DataError, match=rf"(suffix|Add) \{suffix}"):
        ingested(shop, "a.csv", content)
    (shop.folder / "changes/a.csv").unlink()
    assert ingested(shop, f"a.csv{suffix}", content) == [(1,)]


TEXT = "x" * 20_000
WIDE = {"id": range(2_000), "v": pa.DictionaryArray.from_arrays([0] * 2_000, [TEXT])}
WIDE_FILES = {
    "parquet": lambda: parquet(WIDE, store_schema=False),
    "parquet of Arrow's dictionaries": lambda: parquet(WIDE),
    "orc": lambda: orc_file(WIDE | {"v": [TEXT] * 2_000}, dictionary_key_size_threshold=1.0),
    "avro": lambda: avro({"v": "string"}, [{"v": TEXT}] * 2_000),
    "csv": lambda: "id,v\n" + f"1,{TEXT}\n" * 2_000,
    "json": lambda: f'{{"v": "{TEXT}"}}\n' * 2_000,
    "json as an array": lambda: json.dumps([{"v": TEXT}] * 2_000),
}


@pytest.mark.parametrize("kind", ["dictionary", "view", "list", "dataset"])
def test_a_write_reads_repeated_texts_a_bounded_batch_at_a_time(shop, monkeypatch, kind):
    for module in (batch_size, decoding):
        monkeypatch.setattr(module, "BATCH_BYTES", 2**20)
    texts = WIDE["v"][:200]
    given = {
        "dictionary": lambda: pa.table({"v": texts}),
        "view": lambda: pl.DataFrame({"v": pl.Series([TEXT]).gather([0] * 200)}),
        "list": lambda: pa.table({"v": pa.ListArray.from_arrays(range(201), texts)}),
        "dataset": lambda: dataset.dataset(shop.put("a.parquet", parquet({"v": texts}, store_schema=False))),
    }
    tables = []
    ArrowInput(given[kind]()).stage_into(SimpleNamespace(remote=None, append=tables.extend))
    assert sum(table.nbytes for table in tables) > 200 * len(TEXT)
    assert max(table.nbytes for table in tables) < 1.1 * 2**20


@pytest.mark.parametrize("as_dictionary", [False, True])
def test_a_write_reads_a_dataset_as_arrow_does(shop, as_dictionary):
    shop.put("in/zone=eu/n=1/a.parquet", parquet({"id": [1, 2], "box": [{"a": 1}, None], "v.w": ["x", "y"]}))
    shop.put("in/zone=__HIVE_DEFAULT_PARTITION__/n=2/b.parquet", parquet({"id": pa.array([3], pa.int8()), "more": [1]}))
    folders = dataset.HivePartitioning.discover(infer_dictionary=as_dictionary)
    files = [str(path) for path in sorted(shop.folder.glob("in/**/*.parquet"), key=lambda path: path.name)]
    given, tables = dataset.dataset(files, partitioning=folders, partition_base_dir=str(shop.folder / "in")), []
    ArrowInput(given).stage_into(SimpleNamespace(remote=None, append=tables.extend))
    assert [row for table in tables for row in table.to_pylist()] == given.to_table().to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", WIDE_FILES)
def test_batches_are_cut_by_their_decoded_bytes(shop, kind):
    path, source = shop.put("wide", WIDE_FILES[kind]()), shop.config.sources["drops"]
    with closing(Workspace(shop.folder)) as space, CODECS[kind.split()[0]].open_file(path, source, {}, space) as rows:
        sizes = [batch["v"].cast(pa.string()).nbytes for batch in rows.batches()]
    assert sum(sizes) > 2_000 * len(TEXT)
    assert max(sizes) < 1.1 * batch_size.BATCH_BYTES


@pytest.mark.parametrize(("declared", "stored"), [({}, str(UUID)), ({"u": "binary"}, UUID.bytes)])
def test_avros_fixed_uuid_is_stored_as_parquets_is(shop, declared, stored):
    shop.configure(ordering=None, columns=declared)
    fixed = {"type": "fixed", "name": "uuid", "size": 16, "logicalType": "uuid"}
    fields = {"id": "long", "u": ["null", fixed], "all": {"type": "array", "items": "uuid"}}
    records = [{"id": 1, "u": UUID.bytes, "all": [UUID.bytes]}, {"id": 2, "u": None, "all": []}]
    assert ingested(shop, "a.avro", avro(fields, records)) == [(1, stored, [str(UUID)]), (2, None, [])]
