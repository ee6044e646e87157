from datetime import UTC, datetime

import pytest

from lakewright.errors import ConfigError, DataError
from lakewright.ingest.quarantine.replay import replay_quarantine

FIRST, SECOND = "dms/20260301-090005100.csv", "dms/20260301-090006200.csv"
LOAD = "dms/LOAD00000001.csv"

both_types = pytest.mark.parametrize("kind", ["copy_on_write", "merge_on_read"])


def configure(shop, source=None, **table):
    sources = {"dms": {"files": "dms", "format": "dms", **(source or {})}}
    shop.configure(**{"ordering": None, "initial_load": None, "sources": sources, **table})


def values(shop):
    """Before and after compaction."""
    before = dict(zip(shop.column("id"), shop.column("v"), strict=True))
    shop.table.maintenance.compact()
    assert dict(zip(shop.column("id"), shop.column("v"), strict=True)) == before
    return before


@both_types
@pytest.mark.parametrize("names", [[FIRST, FIRST], [FIRST, SECOND], ["dms/cdc9.csv", "dms/cdc10.csv"]])
def test_tied_timestamps_go_to_file_order_then_row_order(shop, kind, names):
    configure(shop, type=kind)
    halves = ["U,09:00:05,1,10\nU,09:00:05,1,11\nI,09:00:06,2,1\n", "U,09:00:05,1,12\nD,09:00:06,2,1\n"]
    for name in set(names):
        shop.put(name, "Op,at,id,v\n" + "".join(half for own, half in zip(names, halves, strict=True) if own == name))
    shop.ingest()
    assert values(shop) == {1: 12}


def test_a_file_that_arrives_late_takes_its_place_by_the_time_in_its_name(shop):
    configure(shop)
    shop.put(SECOND, "Op,id,v\nU,1,new\nD,2,\n")
    shop.ingest()
    shop.put(FIRST, "Op,id,v\nI,3,old\nI,2,old\nI,1,old\n")
    shop.ingest()
    assert values(shop) == {1: "new", 3: "old"}


@both_types
@pytest.mark.parametrize("order", ["together", "load first", "changes first"])
@pytest.mark.parametrize("form", ["csv", "bare", "parquet"])
def test_a_full_load_and_its_changes_agree_in_any_order(shop, kind, order, form):
    configure(shop, {"columns": {"id": "int64", "v": "string"}} if form == "bare" else None, type=kind)
    load, changes = "1,old\n2,old\n", "U,1,new\nD,2,\nI,3,x\nD,3,\nD,8,\n"
    files = {LOAD: load, FIRST: changes} if form == "bare" else {LOAD: "id,v\n" + load, FIRST: "Op,id,v\n" + changes}
    if form == "parquet":
        changed = {"Op": list("UDIDD"), "id": [1, 2, 3, 3, 8], "v": ["new", None, "x", None, None]}
        files = {LOAD[:-3] + "parquet": {"id": [1, 2], "v": ["old", "old"]}, FIRST[:-3] + "parquet": changed}
    for name in reversed(files) if order == "changes first" else files:
        shop.put(name, files[name])
        if order != "together":
            shop.ingest()
    shop.ingest()
    assert values(shop) == {1: "new"}
    assert shop.table.schema.names == ["id", "v", "_lakewright_position", "_hoodie_is_deleted"]


@both_types
def test_a_delete_that_holds_only_its_key_needs_no_ordering_value(shop, kind):
    configure(shop, ordering="updated_at", type=kind)
    shop.put(LOAD, "id,updated_at,v\n1,2026-03-01 10:00:00,a\n2,2026-03-01 10:00:00,b\n")
    shop.put(FIRST, "Op,id,updated_at,v\nD,1,,\n")
    shop.ingest()
    assert (values(shop), shop.quarantined()) == ({2: "b"}, [])


@pytest.mark.parametrize("operation", ["", "I"])
def test_a_change_outranks_the_load_that_is_stamped_later(shop, operation):
    configure(shop, initial_load={"files": "full", "format": "dms"})
    shop.put(FIRST, "Op,at,id,v\nU,2026-03-01 10:02:00,1,new\n")
    shop.put("full/LOAD00000001.csv", f"Op,at,id,v\n{operation},2026-03-01 10:05:00,1,old\n")
    shop.ingest()
    shop.load()
    assert values(shop) == {1: "new"}
    assert shop.column("at") == [datetime(2026, 3, 1, 10, 2, tzinfo=UTC)]


def test_a_plain_export_loads_beneath_the_changes(shop):
    configure(shop, initial_load={"files": "export"})
    shop.put(FIRST, "Op,id,v\nU,1,new\nD,2,\n")
    shop.ingest()
    shop.put("export/a.csv", "id,v\n1,old\n2,old\n3,old\n")
    shop.load()
    assert values(shop) == {1: "new", 3: "old"}


def test_files_without_a_header_may_lack_a_column_that_was_added_later(shop):
    configure(shop, {"columns": {"id": "int64", "v": "string", "w": "int32"}})
    shop.put(FIRST, "I,1,v\n")
    shop.put(SECOND, "I,2,id,7\n")
    shop.ingest()
    assert [row[:3] for row in shop.rows()] == [(1, "v", None), (2, "id", 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [("I,1,a\n", "no header. List its columns"), ("Op,id,v\nX,1,a\n", "row 1 has an operation that is not")],
)
def test_a_file_that_cannot_be_understood_says_why(shop, text, message):
    configure(shop)
    shop.put(FIRST, text)
    with pytest.raises(DataError, match=message):
        shop.ingest()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id + 100 AS id, upper(v) AS v FROM source WHERE v IS NOT NULL AND id < 9",
        "WITH s AS (SELECT id, v FROM source WHERE v <> '') SELECT id + 100 AS id, upper(v) AS v FROM s WHERE s.id < 9",
        "SELECT * REPLACE (id + 100 AS id, upper(v) AS v) FROM (FROM source WHERE id < 9) "
        "WHERE list_transform([v], lambda x: x)[1] <> ''",
        "SELECT s.id + 100 AS id, r.name AS v FROM source s LEFT JOIN (VALUES ('a', 'A'), ('b', 'B')) r(code, name) "
        "ON s.v = r.code WHERE r.name IS NOT NULL AND s.id < 9",
    ],
)
def test_deletes_and_positions_survive_a_transform_that_names_neither(shop, query):
    configure(shop, {"transform": query})
    shop.put(SECOND, "Op,id,v\nU,1,b\nI,2,a\nD,2,\nI,9,a\n")
    shop.ingest()
    shop.put(FIRST, "Op,id,v\nI,1,a\nI,2,a\n")
    shop.ingest()
    assert values(shop) == {101: "B"}


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, max(v) AS v FROM source GROUP BY ALL",
        "SELECT DISTINCT id, v FROM source",
        "SELECT s.* FROM source s JOIN (VALUES ('a')) r(v) USING (v)",
    ],
)
def test_a_transform_that_would_lose_deletes_is_refused(shop, query):
    configure(shop, {"transform": query})
    shop.put(FIRST, "Op,id,v\nI,1,a\n")
    with pytest.raises(ConfigError, match="each change by itself"):
        shop.ingest()


def test_a_replayed_change_keeps_its_position(shop):
    configure(shop, columns={"v": "int64"})
    shop.put(FIRST, "Op,id,v\nI,1,?\nI,2,?\nU,1,5\nI,3,6\n")
    shop.ingest()
    assert shop.quarantined() == [(f"{FIRST}: row 1", b"I,1,?"), (f"{FIRST}: row 2", b"I,2,?")]
    configure(shop, {"null_values": ["?"]}, columns={"v": "int64"})
    replay_quarantine(shop.config)
    assert values(shop) == {1: 5, 2: None, 3: 6}


@pytest.mark.parametrize("line", ["I;1;a,b\n", "I\t1\ta,b\r\n", 'I,1,"a,b",\n', "\nI| 1| a,b\n"])
def test_a_file_without_a_header_is_read_as_people_save_it(shop, line):
    configure(shop, {"columns": {"id": "int64", "v": "string"}})
    shop.put(FIRST, line)
    shop.ingest()
    assert values(shop) == {1: "a,b"}
    shop.put(SECOND, "I,2,a,\nI,3,a,more\n")
    with pytest.raises(DataError, match="more fields a row than"):
        shop.ingest()


def test_a_column_that_is_added_in_the_middle_of_a_file_stops_it_until_it_is_named(shop):
    columns = {"id": "int64", "v": "string"}
    configure(shop, {"columns": columns})
    shop.put(FIRST, '\ufeffI,1,"a\nb"\nI,x,"a"\nI,2,a\nI,3,a\nU,2,b,gold\nU,3,a,\n')
    with pytest.raises(DataError, match="more fields a row than the source's `columns`"):
        shop.ingest()
    configure(shop, {"columns": columns | {"tier": "string"}})
    shop.ingest()
    assert (values(shop), shop.column("tier")) == ({1: "a\nb", 2: "b", 3: "a"}, [None, "gold", None])
    assert shop.quarantined() == [(f"{FIRST}: row 2", b'I,x,"a"')]

    shop.put(SECOND, "U,3,c,\nU,2\nU,1,c,\n")
    with pytest.raises(DataError, match="line 2 has fewer fields than the rows before it"):
        shop.ingest()
