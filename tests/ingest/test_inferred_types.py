import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakewright import Table
from lakewright.errors import ConfigError, DataError
from lakewright.ingest.positions import move_source
from lakewright.ingest.quarantine.replay import replay_quarantine

with_and_without_transform = pytest.mark.parametrize("transform", [None, "SELECT * FROM source"])


def rows_of(values, start=0):
    return "id,seq,v\n" + "".join(f"{key},1,{value}\n" for key, value in enumerate(values, start))


def typed(values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["5", "5.5"], [5.0, 5.5]),
        (["12", "+4755512"], ["12", "+4755512"]),
        (["12", "012"], ["12", "012"]),
        (["12", "12E3"], ["12", "12E3"]),
        (["12", "1e3"], ["12", "1e3"]),
        (["12", "9223372036854775808"], ["12", "9223372036854775808"]),
        (["3.1", "3.10"], ["3.1", "3.10"]),
        (["1.5", "2.50"], [1.5, 2.5]),
        (["0.5", "9007199254740993"], [Decimal("0.5"), Decimal(9007199254740993)]),
        (["9007199254740993", "0.5"], [Decimal(9007199254740993), Decimal("0.5")]),
        (["2026-03-01", "2026-03-01 10:00"], [datetime(2026, 3, 1, hour, tzinfo=UTC) for hour in (0, 10)]),
    ],
    ids=str,
)
def test_a_column_holds_the_same_wherever_its_batches_are_cut(shop, values, expected, cut):
    shop.feed(*([rows_of(values[:1]), rows_of(values[1:], 1)] if cut else [rows_of(values)]))
    assert typed(shop.column("v")) == typed(expected)


@pytest.mark.parametrize("values", [["3.10", "3.1"], ["2", "2.0"], ["2026.3.1", "2026.10.2"], ["Nan"]], ids=str)
def test_values_that_would_read_back_otherwise_are_text(shop, values):
    shop.feed(rows_of(values))
    assert shop.column("v") == values


def test_prices_stay_numbers(shop):
    shop.feed(rows_of(["12.50", "3.10", "0", "0.00", "7", "12.50", "1e3"]), rows_of(["7.5", "3.10"], 7))
    assert shop.column("v") == [12.5, 3.1, 0, 0, 7, 12.5, 1000, 7.5, 3.1]


@with_and_without_transform
@pytest.mark.parametrize(("declared", "expected"), [("float64", [3.1, 3.1]), ("string", ["3.10", "3.1"])])
def test_a_second_spelling_of_a_stored_fraction_stops_until_it_is_declared(shop, declared, expected, transform):
    shop.configure(drops={"transform": transform})
    with pytest.raises(ConfigError, match=r"1.csv: column 'v' has one number in two spellings"):
        shop.feed(rows_of(["3.10"]), rows_of(["3.1"], 1))
    shop.configure(drops={"transform": transform}, columns={"v": declared})
    if declared == "string":
        move_source(shop.config, "drops", "earliest")
    shop.ingest()
    assert shop.column("v") == expected


@pytest.mark.parametrize(("separator", "expected"), [(",", 2000), (".", 2)])
@pytest.mark.parametrize(
    "files", [["id;seq;v\n1;1;12\n", "id;seq;v\n2;1;2.000\n"], ["id;seq;v\n1;1;12\n2;1;2.000\n"]], ids=len
)
def test_a_point_before_three_digits_stops_until_its_meaning_is_set(shop, files, separator, expected):
    with pytest.raises(DataError, match=r"column 'v'.*two readings.*`decimal_separator`"):
        shop.feed(*files)
    shop.configure(drops={"decimal_separator": separator})
    shop.ingest()
    assert shop.column("v") == [12, expected]


@pytest.mark.parametrize("text", ["id;seq;v\n1;1;1.250\n2;1;0.125\n", "id,seq,v\n1,1,1.250\n2,1,2.125\n"])
def test_three_decimals_need_no_setting_where_they_have_one_reading(shop, text):
    shop.feed(text)
    assert shop.column("v")[0] == 1.25


@with_and_without_transform
@pytest.mark.parametrize("key", ["+12", "012", "12.0", "1.2e1", "12 "])
def test_another_spelling_of_an_inferred_key_overwrites_nothing(shop, key, transform):
    shop.configure(drops={"transform": transform})
    shop.feed("id,seq,v\n12,1,old\n", f"id,seq,v\n{key},2,new\n13,2,other\n")
    assert shop.rows() == [(12, 1, "old"), (13, 2, "other")]
    assert shop.quarantined() == [("changes/1.csv: row 1", f"{key},2,new".encode())]

    shop.configure(drops={"transform": transform}, columns={"id": "int64"})
    replay_quarantine(shop.config)
    assert shop.column("v") == ["new", "other"]


def test_keys_that_a_source_always_spells_with_a_point_are_integers(shop):
    shop.feed("id,seq\n1.0,1\n", "id,seq\n1.0,2\n2.0,2\n")
    assert typed(shop.column("id")) == typed([1, 2])


def test_fractions_in_keys_and_partitions_are_text(shop):
    shop.configure(partition_by="release")
    shop.feed("id,seq,release\n1.10,1,3.10\n1.2,1,3.9\n")
    assert shop.rows() == [("1.10", 1, "3.10"), ("1.2", 1, "3.9")]


def test_an_inferred_boolean_takes_only_its_own_words(shop):
    shop.feed(rows_of(["true"]), rows_of(["N", "FALSE"], 1))
    assert (shop.column("v"), len(shop.quarantined())) == ([True, False], 1)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_integer_that_becomes_text_upstream_keeps_the_exact_texts(shop, suffix):
    texts = ["+4755512", "12E3", "N/A"]
    shop.put("export/a.parquet", {"id": [0], "seq": [1], "v": [7]})
    shop.load()
    lines = "".join(json.dumps({"id": key, "seq": 1, "v": text}) + "\n" for key, text in enumerate(texts, 1))
    contents = {"csv": rows_of(texts, 1), "jsonl": lines, "parquet": {"id": [1, 2, 3], "seq": [1] * 3, "v": texts}}
    shop.feed(contents[suffix], suffix=suffix)
    assert shop.column("v") == ["7", *texts]


@pytest.mark.parametrize("text", ["N/A", " 5", ""])
def test_typed_text_is_never_taken_for_a_null_or_trimmed(shop, text):
    shop.feed({"id": [1], "seq": [1], "v": [7]}, {"id": [2], "seq": [1], "v": [text]}, suffix="parquet")
    assert shop.column("v") == ["7", text]


@with_and_without_transform
def test_json_integers_widen_at_any_depth(shop, transform):
    shop.configure(drops={"transform": transform})
    rows = [{"id": n, "seq": 1, "v": value, "box": {"sizes": [value]}} for n, value in enumerate([5, 5.5])]
    shop.feed(*(json.dumps(row) + "\n" for row in rows), suffix="jsonl")
    assert [row[2:] for row in shop.rows()] == [(5.0, {"sizes": [5.0]}), (5.5, {"sizes": [5.5]})]


@pytest.mark.parametrize(("column", "transform"), [("seq", None), ("n", "SELECT * RENAME (n AS seq) FROM source")])
def test_a_delete_ordered_by_a_null_word_removes_nothing(shop, column, transform):
    shop.configure(delete_marker="deleted", drops={"transform": transform})
    header = f"id,{column},deleted\n"
    shop.feed(header + "1,5,false\n2,5,false\n", header + "1,N/A,true\n2,,true\n3,6,false\n")
    assert shop.column("id") == [1, 3]
    assert shop.quarantined() == [("changes/1.csv: row 1", b"1,N/A,true")]

    shop.configure(delete_marker="deleted", drops={"transform": transform, "null_values": ["N/A"]})
    replay_quarantine(shop.config)
    assert shop.column("id") == [3]


def test_a_time_with_an_offset_does_not_enter_a_column_with_no_zone(shop):
    shop.configure(columns={"v": "timestamp_ntz"})
    shop.feed(rows_of(["2026-03-01 10:00", "2026-03-01T10:00:00+02:00"]))
    assert (shop.column("id"), len(shop.quarantined())) == ([0], 1)


def test_a_float32_is_the_same_double_whether_it_or_its_column_is_widened(tmp_path):
    def rows(key, kind):
        return pa.table({"id": [key], "v": pa.array([0.1], kind)})

    table = Table.create(tmp_path / "t", rows(1, pa.float32()).schema, key="id")
    for key, kind in enumerate([pa.float32(), pa.float64(), pa.float32()]):
        table.upsert(rows(key, kind))
    assert table.scan().to_arrow()["v"].to_pylist() == [0.1] * 3


def test_an_ordering_column_widens_and_its_deletes_still_hold(shop):
    shop.configure(delete_marker="gone")
    shop.feed("id,seq,gone\n1,5,false\n2,5,false\n", "id,seq,gone\n2,6,true\n")
    shop.feed("id,seq,gone\n1,5.5,false\n2,5.5,false\n")
    assert shop.rows() == [(1, Decimal("5.5"), False)]


def test_a_sum_never_becomes_text(shop):
    shop.configure(merge="partial", strategies={"v": "increment"})
    shop.feed(rows_of(["1"]), rows_of(["+5", "2"]))
    assert (shop.column("v"), len(shop.quarantined())) == ([1, 2], 1)


def test_whole_prices_may_have_a_point_or_none(shop):
    shop.feed(rows_of(["5", "5.00", "4.99"]))
    assert typed(shop.column("v")) == typed([5.0, 5.0, 4.99])


@pytest.mark.parametrize("row", ["+12,6,false", "12,N/A,true"])
def test_a_doubtful_row_is_quarantined_even_if_it_is_alone_in_its_file(shop, row):
    shop.configure(delete_marker="deleted")
    shop.feed("id,seq,deleted\n12,5,false\n", f"id,seq,deleted\n{row}\n")
    assert (shop.rows(), shop.quarantined()) == ([(12, 5, False)], [("changes/1.csv: row 1", row.encode())])


def test_typed_text_is_not_taken_for_a_missing_date(shop):
    day = date(2026, 3, 1)
    later = {"id": [2, 3], "seq": [1, 1], "v": ["2026-03-01", "N/A"]}
    shop.feed({"id": [1], "seq": [1], "v": [day]}, later, suffix="parquet")
    assert (shop.column("v"), len(shop.quarantined())) == ([day, day], 1)


def line_of(key, value):
    return json.dumps({"id": key, "seq": 1, "v": value}) + "\n"


@pytest.mark.parametrize(
    "values",
    [
        [[], [1, 2]],
        [[None], [], [1.5]],
        [[], [{"a": 1, "b": []}], [{"a": 2, "b": [True]}]],
        [{"a": None}, {"a": 1}],
        [[], ["1"], ["2"]],
    ],
    ids=str,
)
def test_a_place_that_has_had_no_value_takes_the_type_of_its_first(shop, values):
    shop.feed(*(line_of(*each) for each in enumerate(values)), suffix="jsonl")
    assert json.dumps(shop.column("v")) == json.dumps(values)


def test_an_empty_list_waits_for_its_type_in_parquet_and_behind_a_transform(shop):
    shop.configure(drops={"transform": "SELECT * FROM source"})
    shop.put("export/a.parquet", {"id": [0], "seq": [1], "v": [[]]})
    shop.load()
    shop.feed(line_of(1, []), line_of(2, [1.5]), suffix="jsonl")
    assert shop.column("v") == [[], [], [1.5]]


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_list_of_text_stays_one(shop, is_declared):
    shop.configure(columns={"v": "list<string>"} if is_declared else {})
    first = [] if is_declared else ["a"]
    shop.feed(line_of(0, []), line_of(1, first), line_of(2, [1]), suffix="jsonl")
    assert shop.column("v") == [[], first, ["1"]]


def put_int96(shop, name, keys, times):
    rows = pa.table({"id": keys, "seq": [1] * len(keys), "v": times})
    pq.write_table(rows, shop.folder / "changes" / name, use_deprecated_int96_timestamps=True, store_schema=False)


def test_an_int96_time_is_never_cut_to_microseconds(shop):
    put_int96(shop, "0.parquet", [0], pa.array([253_402_214_400 * 10**6], pa.timestamp("us")))
    put_int96(shop, "1.parquet", [1, 2], pa.array([1_000, 1_001], pa.timestamp("ns")))
    shop.ingest()
    assert [(time.year, time.microsecond) for time in shop.column("v")] == [(9999, 0), (1970, 1)]
    assert [position for position, _ in shop.quarantined()] == ["changes/1.parquet: row 2"]

    shop.configure(drops={"transform": "SELECT * REPLACE (v::TIMESTAMP AS v) FROM source"})
    replay_quarantine(shop.config)
    assert shop.column("id") == [0, 1, 2]
