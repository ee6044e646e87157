"""Types that Hudi's releases for table versions 6 and 8 cannot read never get into such a table."""

from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.tables import files_in

NOON = datetime.fromisoformat("2026-03-01 12:00")
older_versions = pytest.mark.parametrize("version", [6, 8])


@older_versions
def test_a_timestamp_with_no_zone_is_refused_by_name_in_a_new_table_and_as_a_new_column(tmp_path, version):
    rows = pa.table({"id": [1], "visits": [[{"at": NOON}]]})
    with pytest.raises(lw.DataError, match=rf"'visits\[\].at' is a timestamp with no zone.*version {version}"):
        lw.Table.create(tmp_path / "t", rows.schema, key="id", version=version)
    table = lw.Table.create(tmp_path / "t", rows.select(["id"]).schema, key="id", version=version)
    files = files_in(table)

    with pytest.raises(lw.DataError, match=r"'visits\[\].at' is a timestamp with no zone"):
        table.upsert(rows)

    assert files_in(table) == files


@older_versions
def test_a_sources_times_with_no_zone_are_stored_in_utc(shop, version):
    shop.configure(version=version)
    shop.put("export/a.parquet", {"id": [1], "seq": [1], "at": [NOON]})
    shop.load()
    shop.put("changes/a.parquet", {"id": [2], "seq": [2], "at": [NOON], "visits": [[{"at": NOON}]]})

    shop.ingest()

    noon = NOON.replace(tzinfo=UTC)
    assert shop.rows() == [(1, 1, noon, None), (2, 2, noon, [{"at": noon}])]


def test_a_decimal_keeps_its_type_in_version_6_and_takes_the_values_that_fit(shop):
    def prices(key, text):
        return {"id": [key], "seq": [key], "price": pa.array([Decimal(text)], pa.decimal128(20, 3))}

    shop.configure(version=6)
    shop.put("export/a.parquet", {"id": [1], "seq": [1], "price": [Decimal("1.25")]})
    shop.load()
    shop.put("changes/a.parquet", prices(2, "2.5"))
    shop.ingest()
    assert (shop.table.schema.field("price").type, shop.column("price")) == (pa.decimal128(3, 2), [1.25, 2.5])

    with pytest.raises(lw.DataError, match=r"'price'.*migrate the table to a wider type"):
        shop.table.upsert(pa.table(prices(3, "1000")))
