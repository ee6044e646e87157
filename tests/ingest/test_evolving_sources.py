import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from lakewright.errors import ContractError, DataError
from lakewright.ingest.conversion import RowConverter
from lakewright.ingest.validation import check_table

both_types = pytest.mark.parametrize("kind", ["copy_on_write", "merge_on_read"])


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def loaded(shop, **columns):
    shop.put("export/a.parquet", {"id": [1, 2], "seq": [1, 1], **columns})
    shop.load()


def type_of(shop, name):
    return shop.table.schema.field(name).type


def before_and_after_compaction(shop):
    yield
    shop.table.maintenance.compact()
    yield


@pytest.mark.parametrize("transform", [None, "SELECT * FROM source"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", "id,seq,Unit Price\n2,2,7\n"),
        ("b.jsonl", lines({"id": 2, "seq": 2, "Unit Price": 7})),
        ("b.parquet", {"id": [2], "seq": [2], "Unit Price": [7]}),
    ],
)
def test_a_later_file_adds_a_column(shop, name, content, transform):
    shop.configure(drops={"transform": transform})
    loaded(shop)
    shop.put("changes/a.csv", "id,seq\n3,1\n")
    shop.put(f"changes/{name}", content)
    assert check_table(shop.config).columns["Unit_Price"] == "int64"
    assert len(shop.ingest()) == 1
    assert shop.rows() == [(1, 1, None), (2, 2, 7), (3, 1, None)]


def test_a_new_columns_type_suits_every_file_of_the_batch(shop):
    loaded(shop)
    shop.put("changes/a.csv", "id,seq,price,code\n1,2,7,12\n")
    shop.put("changes/b.csv", "id,seq,price,code\n2,2,7.5,007\n")
    shop.ingest()
    assert shop.rows() == [(1, 2, 7.0, "12"), (2, 2, 7.5, "007")]


@pytest.mark.parametrize("transform", [None, "SELECT * FROM source"])
@pytest.mark.parametrize("as_json", [True, False])
def test_nested_fields_are_added_and_matched_by_name(shop, as_json, transform):
    shop.configure(drops={"transform": transform})
    loaded(shop, box=[{"a": 1, "b": "x", "lines": [{"n": 1}]}] * 2)
    box = {"lines": [{"sku": 5, "n": 2}], "d": {"e": True}, "a": 2, "later": None}
    if as_json:
        shop.put("changes/a.jsonl", lines({"id": 2, "seq": 2, "box": box}))
    else:
        shop.put("changes/a.parquet", {"id": [2], "seq": [2], "box": [box]})
    shop.ingest()
    for _ in before_and_after_compaction(shop):
        assert shop.column("box") == [
            {"a": 1, "b": "x", "lines": [{"n": 1, "sku": None}], "d": None},
            {"a": 2, "b": None if as_json else "x", "lines": [{"n": 2, "sku": 5}], "d": {"e": True}},
        ]


@both_types
@pytest.mark.parametrize("as_csv", [True, False])
def test_int_becomes_long_and_files_not_rewritten_still_read(shop, kind, as_csv):
    shop.configure(type=kind, partition_by="part")
    loaded(shop, part=["p", "q"], qty=pa.array([1, 2], pa.int32()))
    shop.put("changes/a.csv", "id,seq,part,qty\n1,2,p,3\n")
    shop.ingest()
    assert type_of(shop, "qty") == pa.int32()
    if as_csv:
        shop.put("changes/b.csv", "id,seq,part,qty\n1,3,p,5000000000\n")
    else:
        shop.put("changes/b.parquet", {"id": [1], "seq": [3], "part": ["p"], "qty": [5_000_000_000]})
    shop.ingest()
    for _ in before_and_after_compaction(shop):
        assert (type_of(shop, "qty"), shop.column("qty")) == (pa.int64(), [5_000_000_000, 2])


@both_types
def test_a_wider_decimal_keeps_the_old_files_values(shop, kind):
    shop.configure(type=kind)
    loaded(shop, v=pa.array([Decimal("42.50")] * 2, pa.decimal128(10, 2)))
    shop.put("changes/a.parquet", {"id": [1], "seq": [2], "v": pa.array([Decimal("42.5001")], pa.decimal128(20, 4))})
    shop.ingest()
    for _ in before_and_after_compaction(shop):
        assert list(map(str, shop.column("v"))) == ["42.5001", "42.5000"]


def test_a_nested_type_is_widened_by_a_rewrite(shop):
    loaded(shop, v=pa.array([[1], [2]], pa.list_(pa.int32())))
    shop.configure(columns={"v": "list<int64>"})
    shop.ingest()
    assert (type_of(shop, "v").value_type, shop.column("v")) == (pa.int64(), [[1], [2]])


def test_a_declared_type_holds_until_a_typed_value_outgrows_it(shop):
    shop.configure(columns={"qty": "int32"})
    loaded(shop, qty=[1, 2])
    assert type_of(shop, "qty") == pa.int32()
    shop.put("changes/a.parquet", {"id": [1], "seq": [2], "qty": [5_000_000_000]})
    shop.ingest()
    assert shop.column("qty") == [5_000_000_000, 2]


def test_a_declared_column_that_is_new_or_wider_evolves_the_table(shop):
    loaded(shop, qty=pa.array([1, 2], pa.int32()))
    shop.configure(columns={"QTY": "int64", "price": "decimal(10,2)"})
    shop.put("changes/a.csv", "id,seq,price\n1,2,1.5\n")
    shop.ingest()
    assert type_of(shop, "qty") == pa.int64()
    assert shop.rows() == [(1, 2, 1, Decimal("1.50")), (2, 1, 2, None)]

    shop.configure(columns={"price": "int64"})
    with pytest.raises(ContractError, match=r"'price' is decimal\(10,2\), not int64.*`lakewright migrate orders`"):
        shop.ingest()


@pytest.mark.parametrize(
    ("stored", "name", "content", "types"),
    [
        ([True, False], "a.parquet", [1.5], "double.*bool"),
        ([1.5, 2], "a.parquet", ["many"], "float64.*string"),
        ([1, 2], "a.csv", "many", "int64.*string"),
        (["a", "b"], "a.parquet", [True], "bool.*string"),
        (
            pa.array([Decimal("42.50")] * 2, pa.decimal128(10, 2)),
            "a.parquet",
            pa.array([Decimal("42.5001")], pa.decimal128(6, 4)),
            r"\(6, 4\).*\(10, 2\)",
        ),
    ],
)
def test_a_lossy_change_is_refused_with_nothing_written(shop, stored, name, content, types):
    loaded(shop, v=stored)
    typed = {"id": [1], "seq": [2], "v": content, "added": [1]}
    shop.put(f"changes/{name}", f"id,seq,v,added\n1,2,{content},1\n" if name == "a.csv" else typed)
    before = set(shop.folder.rglob("*"))
    with pytest.raises(DataError, match=f"changes/{name}: .*olumn 'v'.*{types}"):
        shop.ingest()
    assert set(shop.folder.rglob("*")) == before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,seq,paid\n1,1,\n"),
        ("a.jsonl", lines({"id": 1, "seq": 1, "paid": None})),
        ("a.parquet", {"id": [1], "seq": [1], "paid": [None]}),
    ],
)
def test_an_empty_column_waits_for_a_value_and_costs_no_inference(shop, monkeypatch, name, content):
    shop.put(f"export/{name}", content)
    shop.load()
    shop.put(f"changes/{name}", content)
    with monkeypatch.context() as patch:
        patch.delattr(RowConverter, "samples")
        shop.ingest()
    assert shop.table.schema.names == ["id", "seq"]
    shop.put("changes/b.csv", "id,seq,paid\n2,1,2026-03-01 10:00\n")
    shop.ingest()
    assert shop.column("paid") == [None, datetime(2026, 3, 1, 10, tzinfo=UTC)]


def test_a_column_of_only_na_is_kept_as_text(shop):
    shop.put("export/a.csv", "id,seq,country\n1,1,NA\n")
    shop.load()
    shop.put("changes/a.csv", "id,seq,country,region\n2,1,FR,NA\n")
    shop.ingest()
    assert shop.rows() == [(1, 1, "NA", None), (2, 1, "FR", "NA")]


def test_a_column_that_files_stop_bringing_is_kept(shop):
    loaded(shop, note=["a", "b"])
    for key in (1, 3):
        shop.put(f"changes/{key}.csv", f"id,seq\n{key},2\n")
        shop.ingest()
        shop.table.maintenance.compact()
    assert shop.column("note") == ["a", "b", None]


def test_milliseconds_and_microseconds_compare_as_one_time(shop):
    shop.configure(ordering="ts")
    for name, unit, count in (("export/a", "us", 1750000000123000), ("changes/b", "ms", 1750000001123)):
        shop.put(f"{name}.parquet", {"id": [1], "ts": pa.array([count], pa.timestamp(unit, "UTC")), "v": [unit]})
        shop.ingest()
    for _ in before_and_after_compaction(shop):
        assert shop.rows() == [(1, datetime(2025, 6, 15, 15, 6, 41, 123000, UTC), "ms")]


@both_types
@pytest.mark.parametrize(
    ("earlier", "later", "time_format"),
    [
        ("2026-03-01T09:30:00Z", "2026-03-01T10:30:00Z", None),
        ("2026-03-01T15:00:00+05:30", "2026-03-01T16:00:00+05:30", None),
        (1772357400, 1772361000, "epoch_s"),
        (1772357400000, 1772361000000, "epoch_ms"),
    ],
)
def test_two_spellings_of_time_compare_as_times(shop, kind, earlier, later, time_format):
    shop.configure(type=kind, ordering="at", drops={"time_formats": {"at": time_format} if time_format else {}})
    shop.put("export/a.csv", "id,at,v\n1,2026-03-01 10:00:00,old\n2,2026-03-01 10:00:00,old\n")
    shop.load()
    shop.put("changes/a.jsonl", lines({"id": 1, "at": earlier, "v": "new"}, {"id": 2, "at": later, "v": "new"}))
    shop.ingest()
    for _ in before_and_after_compaction(shop):
        assert shop.column("v") == ["old", "new"]
        assert shop.column("at")[1] == datetime(2026, 3, 1, 10, 30, tzinfo=UTC)


@pytest.mark.parametrize(("folder", "column"), [("export", "at"), ("changes", "at"), ("changes", "added")])
def test_a_time_with_two_readings_is_refused_on_every_path(shop, folder, column):
    shop.configure(ordering="at")
    if folder == "changes":
        shop.put("export/a.csv", "id,at\n1,2026-03-01 10:00:00\n")
        shop.load()
    row = {"id": "1", "at": "2026-03-01 11:00:00", column: "01/03/2026 10:00"}
    shop.put(f"{folder}/b.csv", f"{','.join(row)}\n{','.join(row.values())}\n")
    with pytest.raises(DataError, match=f"b.csv: .*'{column}'.*day first.*%d/%m.*month first.*%m/%d"):
        shop.ingest() if folder == "changes" else shop.load()


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_times_in_a_parquet_text_column_compare_as_times(shop, kind):
    shop.put(
        "export/a.parquet", {"id": [1, 2, 3], "seq": pa.array(["2026-03-01 10:00:00"] * 2 + ["2026/3/1 9:00"], kind)}
    )
    times = ["2026-03-01T09:30:00Z", "2026-03-01T10:30:00Z", "2026/3/1 10:00"]
    shop.load()
    shop.put("changes/a.parquet", {"id": [1, 2, 3], "seq": pa.array(times, kind), "v": ["new"] * 3})
    shop.ingest()
    assert shop.column("v") == [None, "new", "new"]


@pytest.mark.parametrize("load", [{}, {"transform": "SELECT * FROM source"}], ids=str)
@pytest.mark.parametrize("text", ["01/03/2026 10:00", "v1"])
def test_a_parquet_ordering_column_stays_text_only_if_declared(shop, text, load):
    shop.configure(load=load)
    shop.put("export/a.parquet", {"id": [1], "seq": [text]})
    with pytest.raises(DataError, match=r"'seq'.*(day first.*%d/%m.*month first.*%m/%d|compared as text)"):
        shop.load()
    shop.configure(load=load, columns={"seq": "string"})
    shop.load()
    assert shop.column("seq") == [text]


@pytest.mark.parametrize("changed", ["id,seq,n\n1,1,5\n2,1,2\n", "id,seq,n\n1,1,5\n2,1,10\n"])
def test_a_changed_file_never_increments_twice(shop, changed, monkeypatch):
    monkeypatch.setattr("lakewright.sources.files.source.SETTLE_SECONDS", 0)
    shop.configure(merge="partial", strategies={"n": "increment"})
    shop.put("changes/a.csv", "id,seq,n\n1,1,5\n")
    shop.ingest()
    shop.put("changes/a.csv", "id,seq,n\n1,1,5\n2,1,1")
    shop.ingest()
    shop.put("changes/a.csv", changed)
    with pytest.raises(DataError, match=r"a.csv: .*twice.*new name"):
        shop.ingest()
    assert shop.column("n") == [5, 1]
