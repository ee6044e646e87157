"""A slice is not searched if the key ranges that its commits record miss the batch's."""

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.schema.avro import to_avro
from tests.support.foreign import foreign_commit
from tests.support.tables import state


@pytest.mark.parametrize(("stored", "key"), [([2, 5, 10], 5), ([2, 10, 30], 10), ([-3, -2, -1], -2), ([2, 5, 7], 5)])
def test_a_key_is_found_after_another_engine_has_made_its_column_text(tmp_path, stored, key):
    rows, changed = pa.table({"id": stored, "seq": [1] * 3}), pa.table({"id": [str(key)], "seq": [2]})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id", ordering="seq", outside_writers="take_turns")
    after = str(int(table.upsert(rows).last_time) + 1)
    foreign_commit(table.location, after, {"schema": to_avro(changed.schema, "t")})

    table.upsert(changed)

    assert state(table) == sorted(((str(id), 2 if id == key else 1) for id in stored), key=repr)
    assert state(table, where=f"id = '{key}'") == [(str(key), 2)]
