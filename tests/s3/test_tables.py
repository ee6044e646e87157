"""The engine's features, on S3."""

import os
import random

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.storage.s3.storage import PART_BYTES
from tests.support.model import ModelledTable, play, spelt
from tests.support.tables import ORDERS, TABLE_TYPES, batch, order, state

pytestmark = pytest.mark.s3

CONTRACT = {"key": "id", "ordering": "seq", "partition_by": "region", "delete_marker": "deleted"}


@pytest.mark.parametrize(
    ("rule", "type", "layout"),
    [
        ("event_time", "merge_on_read", "table"),
        ("partial", "merge_on_read", "buckets"),
        ("custom", "copy_on_write", "partition"),
    ],
)
def test_a_random_history_gives_what_a_dictionary_gives(s3, rule, type, layout):
    model, rng = ModelledTable(s3, rule, type, layout), random.Random(rule)
    for step in range(12):
        play(model, rng, step // 2)
        assert spelt(model.table.scan().to_arrow()) == model.expected()
    for time, rows in list(model.past.items())[::3]:
        assert spelt(model.table.scan(as_of=time).to_arrow()) == rows


def test_changes_checkpoints_services_and_migration(s3):
    table = lw.Table.create(f"{s3}/old", ORDERS, type="merge_on_read", **CONTRACT)
    move = lw.CheckpointMove("feed", None, "1", {"ledger": b"seen"})
    first = table.bulk_insert(batch(order("a", 1), order("b", 1), order("c", 1)), checkpoint=move)
    table.upsert(batch(order("a", 2), order("b", 2, deleted=True)))
    assert sorted(table.changes(first.completed, cdc=True).to_arrow()["op"].to_pylist()) == ["d", "u"]
    assert table.changes(first.completed).to_arrow()["id"].to_pylist() == ["a"]
    assert state(table, view="read_optimized") == [("a", 1), ("b", 1), ("c", 1)]
    table.maintenance.compact()
    table.insert_overwrite(batch(order("d", 1, region="us")))
    assert state(table, where="seq > 1") == [("a", 2)]
    table.delete_partitions(["region=us"])
    assert table.maintenance.clean(1).files > 0

    table.migrate(f"{s3}/new", type="copy_on_write")
    new = lw.Table.open(f"{s3}/new")
    new.upsert(batch(order("b", 1)))
    assert state(new) == [("a", 2), ("c", 1)]
    assert (new.checkpoints(), new.read_side_file("ledger")) == ({"feed": "1"}, b"seen")


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_awkward_partition_values_and_folder_names(s3, s3_server, type):
    regions = ["a b+c", "50%2F", "x/y", "..", "?versionId=1#", "<&>'\"", "日本😀", "tab\t\n\x01", "*[a]\\", " ", None]
    url = f"{s3}/my lake+é%20"
    table = lw.Table.create(url, ORDERS, type=type, **CONTRACT)
    for seq in (1, 2):
        table.upsert(batch(*(order(str(n), seq, region=region) for n, region in enumerate(regions))))
    table.maintenance.compact()
    table.upsert(batch(order("0", 2, region=regions[0])))
    assert table.maintenance.clean(1).files > 0
    assert state(lw.Table.open(url), ("region", "seq")) == sorted(((region, 2) for region in regions), key=repr)
    assert [key for key in s3_server.keys(url) if ".marker" in key] == []


def test_a_base_file_larger_than_a_part(s3):
    count = PART_BYTES // 4000
    rows = pa.table({"id": range(count), "blob": [os.urandom(4096) for _ in range(count)]})
    table = lw.Table.create(s3, rows.schema, key="id")
    table.bulk_insert(rows)
    assert table.file_slices()[0].base.size > PART_BYTES
    assert table.scan().to_arrow().sort_by("id")["blob"] == rows["blob"]


def test_an_empty_prefix_is_no_table_and_a_used_one_is_not_taken(s3):
    with pytest.raises(lw.TableNotFoundError):
        lw.Table.open(s3)
    lw.Table.create(f"{s3}/inner", ORDERS, key="id")
    for url in (s3, f"{s3}/inner"):
        with pytest.raises(lw.TableExistsError):
            lw.Table.create(url, ORDERS, key="id")
