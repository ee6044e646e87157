import pytest

from lakewright.errors import ConfigError


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(("written", "column"), [("delted", "deleted"), ("is_deleted", "gone")])
def test_a_misspelt_delete_marker_stops_and_is_mended_in_place(shop, written, column, is_loaded):
    shop.configure(delete_marker=written)
    if is_loaded:
        shop.put("export/a.csv", "id,seq\n1,1\n")
        shop.load()
    with pytest.raises(ConfigError, match=f"0.csv: it lacks the delete marker '{written}'.*'{column}'"):
        shop.feed(f"id,seq,{column}\n1,2,true\n2,2,false\n")
    shop.configure(delete_marker=column)
    shop.ingest()
    assert shop.column("id") == [2]


def test_mending_the_marker_applies_the_deletes_that_were_stored_as_rows(shop):
    shop.configure(delete_marker="delted", drops={"columns": {"delted": "boolean"}}, columns={"deleted": "boolean"})
    shop.feed("id,seq,deleted\n1,2,true\n2,2,false\n")
    shop.configure(delete_marker="deleted")
    shop.feed("id,seq,deleted\n1,1,false\n3,1,false\n")
    assert shop.column("id") == [2, 3]


@pytest.mark.parametrize("mended", [{"renamed": {"gone": "deleted"}}, {"delete_marker": "gone"}])
@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("csv", ["id,seq,deleted\n1,1,0\n2,1,0\n", "id,seq,gone\n1,2,1\n"]),
        ("jsonl", ['{"id":1,"seq":1}\n{"id":2,"seq":1,"deleted":false}\n', '{"id":1,"seq":2,"gone":true}\n']),
    ],
)
def test_a_marker_that_is_renamed_upstream_stops(shop, suffix, files, mended):
    shop.configure(delete_marker="deleted")
    with pytest.raises(ConfigError, match=r"`renamed`, as \{gone: deleted\}"):
        shop.feed(*files, suffix=suffix)
    shop.configure(**{"delete_marker": "deleted"} | mended)
    shop.ingest()
    assert shop.column("id") == [2]


@pytest.mark.parametrize("column", ["is_del", "DEL_FLAG", "gone"])
def test_ones_and_zeros_under_a_markers_name_are_taken_for_the_marker(shop, column):
    shop.configure(delete_marker="deleted")
    with pytest.raises(ConfigError, match=f"If the column '{column.lower()}' is the marker"):
        shop.feed(f"id,seq,model,{column}\n1,1,1,1\n")


def test_files_with_no_deletes_need_no_marker(shop):
    shop.configure(delete_marker="deleted")
    shop.put("export/a.csv", "id,seq,active\n1,1,true\n")
    shop.load()
    shop.feed("id,seq,active,note\n2,1,true,a\n", "id,deleted\n1,true\n", "id,seq,active,note\n3,1,false,b\n")
    assert shop.column("id") == [2, 3]


@pytest.mark.parametrize(
    ("table", "source", "message"),
    [
        ({}, {"time_formats": {"craeted": "epoch_s"}}, "`time_formats` names 'craeted'.*Did you mean 'created'"),
        ({}, {"columns": {"zip": "string"}}, "`columns` names 'zip', which is not one of its columns"),
        ({"columns": {"craeted": "string"}}, {}, "`columns` names 'craeted'.*Did you mean 'created'"),
        ({"columns": {"zip": "string"}}, {}, "`columns` names 'zip', which no source has"),
    ],
)
def test_a_setting_for_a_column_that_is_not_there_stops(shop, table, source, message):
    shop.configure(**table, drops=source, initial_load=None)
    with pytest.raises(ConfigError, match=message):
        shop.feed("id,seq,created\n1,1,1772359200\n")
    assert not list(shop.folder.rglob("hoodie.properties"))


def test_a_column_that_is_yet_to_come_may_be_declared(shop):
    source = {"time_formats": {"paid": "epoch_s"}, "columns": {"line2": "string"}}
    shop.configure(columns={"paid": "timestamp", "line2": "string"}, drops=source)
    shop.feed("id,seq,line1\n1,1,a\n", "id,seq,paid\n2,1,1772359200\n")
    assert [paid and paid.year for paid in shop.column("paid")] == [None, 2026]


def test_a_column_may_be_declared_ahead_for_json_or_for_a_table_that_exists(shop):
    shop.configure(columns={"coupon": "string"})
    shop.feed('{"id":1,"seq":1}\n', suffix="jsonl")
    shop.configure(columns={"coupon": "string", "paid": "timestamp"})
    shop.feed("id,seq\n2,1\n")
    assert shop.rows() == [(1, 1, None, None), (2, 1, None, None)]


def test_a_declared_column_that_neither_the_load_nor_the_first_changes_have_stops(shop):
    shop.configure(columns={"zip": "string"})
    shop.put("export/a.csv", "id,seq\n1,1\n")
    shop.load()
    with pytest.raises(ConfigError, match="`columns` names 'zip', which no source has"):
        shop.feed("id,seq\n2,1\n")
    shop.configure(columns={"zip": "string"}, drops={"columns": {"zip": "string"}})
    shop.ingest()
    assert shop.rows() == [(1, 1, None), (2, 1, None)]


@pytest.mark.parametrize(
    ("suffix", "files", "column", "code"),
    [
        ("csv", ["id,seq,n,deleted\n1,1,a,0\n2,1,a,0\n", "id,seq,n,op\n1,2,a,D\n2,2,b,U\n"], "op", "'D'"),
        ("csv", ["id,seq,n,deleted\n1,1,a,0\n2,1,a,0\n", "id,seq,n,kind\n1,2,a,3\n2,2,b,2\n"], "kind", "3"),
        ("csv", ["id,seq\n1,1\n2,1\n", "id,seq,op\n1,2,delete\n"], "op", "'delete'"),
        ("jsonl", ['{"id":1,"seq":1}\n{"id":2,"seq":1,"deleted":false}\n', '{"id":1,"seq":2,"op":"d"}\n'], "op", "'d'"),
    ],
)
def test_a_marker_that_another_column_replaces_stops(shop, suffix, files, column, code):
    shop.configure(delete_marker="deleted")
    with pytest.raises(ConfigError, match=f"1.{suffix}: it lacks the delete marker.*new column '{column}'"):
        shop.feed(*files, suffix=suffix)
    query = f"SELECT * EXCLUDE ({column}), {column} = {code} AS deleted FROM source"
    shop.configure(delete_marker="deleted", drops={"transform": query})
    shop.ingest()
    assert shop.column("id") == [2]


def test_a_column_that_comes_as_the_marker_goes_may_be_declared_and_later_ones_need_not(shop):
    shop.configure(delete_marker="deleted")
    with pytest.raises(ConfigError, match="Declare the others under `columns`"):
        shop.feed("id,seq,n,deleted\n1,1,a,0\n", "id,seq,n,email\n2,1,a,b@x\n")
    shop.configure(delete_marker="deleted", columns={"email": "string"})
    shop.feed("id,seq,n,email,city\n3,1,a,c@x,Oslo\n")
    assert shop.column("city") == [None, None, "Oslo"]
