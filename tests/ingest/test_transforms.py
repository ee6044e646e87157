import traceback
from datetime import UTC, datetime

import pytest

from lakewright.errors import ConfigError, DataError


def test_a_timetable_with_its_times_left_null_takes_them_from_the_changes(shop):
    shop.configure(
        ordering=None,
        load={"files": "all.csv", "transform": "SELECT * EXCLUDE (air_time) REPLACE (NULL AS delay) FROM source"},
        drops={"files": "all.csv"},
    )
    shop.put("all.csv", "id,delay,air_time\n1,-2,1.5\n2,NA,NA\n")
    shop.load()
    assert shop.rows() == [(1, None, None), (2, None, None)]
    shop.ingest()
    assert shop.rows() == [(1, -2, 1.5), (2, None, None)]


def test_a_transform_sees_the_tables_types_whatever_one_file_looks_like(shop):
    query = """
        SELECT id, epoch_ms(seq) AS seq, upper(code) AS code, zip AS postcode, op = 'D' AS deleted FROM source
    """
    shop.configure(delete_marker="deleted", drops={"transform": query})
    shop.put("changes/a.csv", "op,id,seq,code,zip\nI,1,0,a,01234\nI,2,0,b,01234\n")
    shop.ingest()
    shop.put("changes/b.csv", "op,id,seq,code,zip\nU,1,1000,1.50,54321\nD,2,1000,,\n")
    shop.ingest()
    assert shop.rows() == [(1, datetime(1970, 1, 1, 0, 0, 1), "1.50", "54321", False)]  # noqa: DTZ001


def test_a_transform_may_change_a_columns_type_and_keep_its_name(shop):
    shop.configure(drops={"transform": "SELECT * REPLACE (strftime(at_, '%Y-%m-%d %H') AS at_) FROM source"})
    shop.put("changes/a.csv", "id,seq,at_\n1,1,2026-03-01T01:30:00+05:30\n")
    shop.ingest()
    assert shop.column("at_") == ["2026-02-28 20"]


def test_a_transform_may_read_its_source_twice_and_a_file_of_the_project(shop):
    query = "SELECT * FROM (FROM source UNION ALL SELECT id + 10, seq FROM source), read_csv('when.csv')"
    shop.configure(drops={"transform": query})
    shop.put("when.csv", "seen\n2026-03-01T10:00:00Z\n")
    shop.put("changes/a.parquet", {"id": [1], "seq": [1]})
    shop.ingest()
    assert shop.rows() == [(key, 1, datetime(2026, 3, 1, 10, tzinfo=UTC)) for key in (1, 11)]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"transform": "SELEC 1"}, ConfigError, "not valid SQL"),
        ({"transform": "DROP TABLE source; FROM source"}, ConfigError, "one query"),
        ({"transform": "SELECT id, sqe FROM source"}, DataError, r"a.csv: its `transform` failed: .*sqe"),
        ({"transform": "SELECT id, v::INT AS seq FROM source"}, DataError, r"a.csv: row 1, .* failed on a value: Conv"),
        ({"transform": "FROM source", "columns": {"v": "date"}}, DataError, r"a.csv: row 1, column 'v': the value"),
    ],
)
def test_a_transform_that_fails_says_why_and_creates_nothing(shop, settings, error, message):
    shop.configure(drops=settings)
    shop.put("changes/a.csv", "id,seq,v\n1,1,x\n")
    with pytest.raises(error, match=message):
        shop.ingest()
    assert not list(shop.folder.rglob("hoodie.properties"))


def test_a_column_set_to_null_keeps_its_type_though_no_change_has_arrived(shop):
    shop.configure(load={"transform": "SELECT * REPLACE (NULL AS delay) FROM source"})
    shop.put("export/a.csv", "id,seq,delay\n1,1,7\n")
    shop.load()
    shop.put("changes/a.csv", "id,seq,delay\n1,2,7\n")
    shop.ingest()
    assert shop.rows() == [(1, 2, 7)]


def test_a_variable_in_a_failing_transform_is_not_shown(shop, monkeypatch):
    monkeypatch.setenv("SALT", "hunter2")
    shop.configure(load={"transform": 'SELECT id, seq, md5("${SALT}") AS hashed FROM source'})
    shop.put("export/a.csv", "id,seq\n1,1\n")
    with pytest.raises(DataError, match=r"\$\{SALT\}") as raised:
        shop.load()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
