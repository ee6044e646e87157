from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from tests.support.tables import (
    ORDERS,
    STORED_TYPES,
    TABLE_TYPES,
    batch,
    canonical,
    create_orders,
    order,
    state,
    typed_rows,
)


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_every_column_type_comes_back_from_base_files_and_logs(tmp_path, type):
    table = lw.Table.create(tmp_path / "t", typed_rows([0], 1).schema, key="id", ordering="seq", type=type)
    table.bulk_insert(typed_rows(range(-2, 6), seq=1).slice(2))
    table.upsert(typed_rows([0, 1, 2], seq=2, shift=1))
    expected = pa.concat_tables([typed_rows([0, 1, 2], seq=2, shift=1), typed_rows([3, 4, 5], seq=1)])

    assert table.schema == STORED_TYPES
    assert canonical(table.scan().to_arrow()) == canonical(expected, STORED_TYPES)
    table.maintenance.compact()
    assert canonical(table.scan("read_optimized").to_arrow()) == canonical(expected, STORED_TYPES)


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_required_columns_hold_at_any_depth_and_a_delete_needs_none_of_them(tmp_path, type):
    def required(name, kind):
        return pa.field(name, kind, nullable=False)

    inner = pa.struct([required("n", pa.int64()), required("all", pa.list_(required("item", pa.string())))])
    schema = pa.schema([required("id", pa.int64()), required("name", pa.string()), ("inner", inner)])
    rows = [{"id": 1, "name": "a", "inner": {"n": 1, "all": ["x"]}}, {"id": 2, "name": "b", "inner": None}]
    table = lw.Table.create(tmp_path / "t", schema, key="id", type=type)
    table.upsert(pa.Table.from_pylist([*rows, {"id": 3, "name": "c"}], schema))
    table.upsert(pa.Table.from_pylist(rows))
    table.delete(pa.table({"id": [3]}))
    table.maintenance.compact()

    assert table.scan().to_arrow().sort_by("id").to_pylist() == rows
    assert table.schema == schema
    with pytest.raises(lw.DataError, match=r"'name' is required"):
        table.upsert(pa.table({"id": [1]}))
    with pytest.raises(lw.DataError, match=r"'inner.all\[\]' is required"):
        table.upsert(pa.Table.from_pylist([{"id": 1, "name": "a", "inner": {"n": 1, "all": [None]}}]))


@pytest.mark.parametrize(
    "convert",
    [
        pa.Table.to_reader,
        lambda rows: rows.to_pandas(),
        lambda rows: pd.concat([rows.to_pandas()] * 2).iloc[[1, 0]],
        pl.from_arrow,
        lambda rows: pl.from_arrow(rows).cast({"region": pl.Categorical}),
        lambda rows: duckdb.connect().from_arrow(rows),
    ],
    ids=["reader", "pandas", "pandas with an index", "polars", "polars categorical", "duckdb"],
)
def test_anything_with_an_arrow_stream_can_be_written(tmp_path, convert):
    table = create_orders(tmp_path)
    table.upsert(convert(batch(order("a", 1), order("b", 2, region="us"))))
    assert state(table, ["id", "seq", "region"]) == [("a", 1, "eu"), ("b", 2, "us")]


def test_columns_match_by_name_in_any_case_and_missing_ones_are_null(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(pa.table({"Region": ["eu"], "SEQ": pa.array([1], pa.int8()), "id": ["a"]}))
    assert table.scan().to_arrow().to_pylist() == [order("a", 1, status=None, deleted=None)]


def test_numbers_convert_where_no_digit_is_lost(tmp_path):
    stored = pa.table({"id": [1], "rate": [0.1], "price": pa.array([Decimal("19.90")], pa.decimal128(12, 2))})
    table = lw.Table.create(tmp_path / "t", stored.schema, key="id")
    table.upsert(pa.table({"id": [1.0], "rate": [Decimal("0.1")], "price": [19.9]}))
    assert table.scan().to_arrow().equals(stored)


def test_a_scan_with_meta_columns_loads_into_another_table(tmp_path):
    source, copy = create_orders(tmp_path / "source"), create_orders(tmp_path / "copy")
    source.upsert(batch(order("a", 1)))
    commit = copy.bulk_insert(source.scan(columns=["_hoodie_commit_time", *ORDERS.names]))
    assert state(copy, ["id", "_hoodie_commit_time"]) == [("a", commit.requested)]


def test_a_write_returns_its_instant_and_counts_each_row_once(tmp_path):
    table = create_orders(tmp_path)
    table.bulk_insert(batch(order("a", 5), order("b", 5), order("c", 5)))
    commit = table.upsert(
        batch(order("a", 6), order("a", 7), order("b", 4), order("c", 6, deleted=True), order("d", 1), order("e", 1))
    )
    summary = commit.summary
    assert (summary.rows_inserted, summary.rows_updated, summary.rows_deleted, summary.rows_ignored) == (2, 1, 1, 2)
    assert summary.bytes_written == sum(
        file.size for each in table.file_slices() for file in each.files if file.instant == commit.requested
    )
    assert table.history()[-1] == commit
    assert table.history(summaries=True)[-1].summary == summary
    assert [(each.action, each.state) for each in table.history()] == [("deltacommit", "completed")] * 2


def test_hudis_own_delete_column_deletes_too(tmp_path):
    rows = pa.table({"id": [1, 2, 1], "_hoodie_is_deleted": [False, None, True]})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id")
    table.upsert(rows)
    assert state(table, ["id"]) == [(2,)]


def test_keys_and_partition_paths_are_spelt_as_hudi_spells_them(tmp_path):
    at = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)
    rows = pa.table(
        {
            "k": [""],
            "day": [date(2026, 3, 1)],
            "at": [at],
            "n": [Decimal("1.50")],
            "p": ["../5%"],
            "q": pa.nulls(1, pa.int32()),
        }
    )
    table = lw.Table.create(tmp_path / "t", rows.schema, key=["k", "day", "at", "n"], partition_by=["p", "q"])
    table.upsert(rows)
    assert state(table, ["_hoodie_record_key", "_hoodie_partition_path"]) == [
        ("k:__empty__,day:2026-03-01,at:1000000,n:1.50", "p=..%2F5%25/q=__HIVE_DEFAULT_PARTITION__")
    ]


def noise(ids, seq=0):
    return pa.table({"id": ids, "seq": [seq] * len(ids), "noise": np.random.default_rng(0).random(len(ids))})


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_new_keys_fill_base_files_up_to_the_size_limit(tmp_path, type):
    table = lw.Table.create(tmp_path / "t", noise([0]).schema, key="id", type=type, max_file_size="100kB")
    table.bulk_insert(noise(range(60_000)))
    sizes = sorted(each.base.size for each in table.file_slices())
    assert len(sizes) > 5
    assert sizes[-1] <= 100_000
    assert sizes[len(sizes) // 2] > 80_000
    assert table.scan().count() == 60_000


@pytest.mark.parametrize(("small_file_limit", "groups"), [(None, 1), (0, 5)])
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_small_files_take_new_keys(tmp_path, type, small_file_limit, groups):
    table = create_orders(tmp_path, type, small_file_limit=small_file_limit)
    for key in "abcde":
        lw.Table.open(table.location).upsert(batch(order(key, 1)))
    assert len(table.file_slices()) == groups
    assert table.scan("read_optimized").count() == 5


def test_a_write_never_folds_logs_into_a_base_file(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    table.upsert(batch(order("a", 2), order("b", 1)))
    table.upsert(batch(order("c", 1)))
    assert state(table, view="read_optimized") == [("a", 1), ("b", 1), ("c", 1)]


def test_copy_on_write_rewrites_only_the_file_that_holds_the_key_and_keeps_other_rows_times(tmp_path):
    table = lw.Table.create(tmp_path / "t", noise([0]).schema, key="id", max_file_size="50kB")
    load = table.bulk_insert(noise(range(10_000)))
    update = table.upsert(noise([77], seq=1))
    assert update.summary.files_written == 1
    times = table.scan(columns=["_hoodie_commit_time"]).to_arrow().column(0).value_counts().to_pylist()
    assert {each["values"]: each["counts"] for each in times} == {load.requested: 9_999, update.requested: 1}


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_load_beyond_the_memory_budget_merges_within_itself_and_with_stored_keys(tmp_path, type):
    table = lw.Table.create(
        tmp_path / "t", noise([0]).schema, key="id", ordering="seq", type=type, memory_budget="200kB"
    )
    table.upsert(noise([1, 2], seq=5))
    table.delete(pa.table({"id": [3], "seq": [5]}))
    parts = [noise(range(30_000), seq=1), noise([2, 4], seq=9), noise([4, 5], seq=0)]

    commit = table.bulk_insert(pa.concat_tables(parts).to_reader(max_chunksize=1000))

    rows = table.scan().to_arrow().sort_by("id")
    assert rows["id"].to_pylist() == [id for id in range(30_000) if id != 3]
    assert rows["seq"].to_pylist()[:6] == [1, 5, 9, 9, 1, 1]
    assert (commit.summary.rows_inserted, commit.summary.rows_updated) == (29_997, 1)


def test_a_checkpoint_commits_with_its_rows_and_is_carried_forward(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)), checkpoint=lw.CheckpointMove("drops", None, "1", {"one.json": b"[1]"}))
    table.upsert(batch(order("a", 2)), checkpoint=lw.CheckpointMove("other", None, "x"))
    table.upsert(batch(order("a", 3)))
    table.maintenance.compact()
    table.maintenance.clean(retain_commits=1)
    assert table.checkpoints() == {"drops": "1", "other": "x"}
    assert table.read_side_file("one.json") == b"[1]"

    with pytest.raises(lw.CheckpointConflictError, match="'drops'"):
        table.upsert(batch(order("a", 4)), checkpoint=lw.CheckpointMove("drops", None, "1"))
    assert state(table) == [("a", 3)]


@pytest.mark.parametrize(("count", "codec"), [(200, "SNAPPY"), (5000, "ZSTD")])
def test_only_a_tiny_base_file_does_without_zstd(tmp_path, count, codec):
    rows = pa.table({"id": range(count)})
    lw.Table.create(tmp_path, rows.schema, key="id").bulk_insert(rows)

    [file] = tmp_path.glob("*.parquet")
    assert pq.read_metadata(file).row_group(0).column(0).compression == codec
    assert pq.read_table(file)["id"] == rows["id"]
