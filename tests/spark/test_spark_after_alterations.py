"""Each release of Hudi reads a table whose columns were renamed, dropped and retyped in place, and writes on."""

from decimal import Decimal

import pyarrow as pa
import pytest

import lakewright as lw
from tests.spark.judge import REFERENCE, RELEASES
from tests.spark.sample import sampling
from tests.support.tables import TABLE_TYPES, canonical

pytestmark = pytest.mark.spark


@sampling("type", TABLE_TYPES, "merge_on_read")
@pytest.mark.parametrize(
    "judge",
    [pytest.param(each, marks=[] if each == REFERENCE else pytest.mark.spark_full) for each in RELEASES],
    indirect=True,
)
def test_renamed_dropped_retyped_and_absent_columns(judge, tmp_path, type):
    place = [{"zip": 150, "city": "Oslo"}] * 3
    rows = pa.table({"id": [1, 2, 3], "seq": [1] * 3, "p": [7, 8, 8], "note": list("abc"), "fax": [5] * 3, "at": place})
    settings = {"type": type, "version": RELEASES[judge.release].table_version}
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", ordering="seq", partition_by="p", **settings)
    table.upsert(rows.append_column("n", [[1, 2, 3]]))
    before = table.upsert(pa.table({"id": [1], "seq": [2], "p": [8], "remark": ["A"]}))

    def assert_same(**when):
        ours = table.scan(**when).to_arrow()
        theirs = judge.read(table.location, **when)
        assert sorted(theirs.column_names) == sorted(ours.column_names)
        assert canonical(theirs.select(ours.column_names)) == canonical(ours)

    assert_same()
    kinds = {"id": pa.string(), "p": pa.string(), "n": pa.decimal128(38, 18)}
    kinds["at"] = pa.struct({"code": pa.string(), "city": pa.string()})
    table.alter_columns(renamed={"note": "remark", "at.zip": "code"}, dropped="fax", types=kinds)
    assert_same()
    if judge.release == REFERENCE:
        assert_same(as_of=before.requested)
    table.upsert(
        pa.table({"id": ["2", "B"], "seq": [3, 3], "p": ["8", "x"], "fax": ["new"] * 2, "n": [Decimal("0.5")] * 2})
    )
    assert_same()
    assert judge.read(table.location).sort_by("id")["fax"].to_pylist() == [None, "new", None, "new"]
    if judge.release == REFERENCE:
        judge.write(table.location, table.scan(where="id = '3'").to_arrow().set_column(3, "remark", [["C"]]))
        assert table.scan().to_arrow().sort_by("id")["remark"].to_pylist() == ["A", "b", "C", None]
