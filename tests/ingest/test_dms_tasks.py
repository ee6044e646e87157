"""DMS's files as the settings of a task, and the changes to its database's table, make them."""

import gzip
import os
import shutil
import time

import pytest

from lakewright.errors import ConfigError, DataError
from lakewright.ingest.positions import move_source
from lakewright.ingest.quarantine.replay import replay_quarantine
from tests.ingest.test_dms import FIRST, LOAD, SECOND, configure, values

THIRD = "dms/20260301-090007300.csv"
WITH_FAX = {"id": "int64", "fax": "string", "v": "string"}


@pytest.mark.parametrize("name", ["SEGMENT1_LOAD00000001.csv", "SEGMENTZ_LOAD0000000A.csv", "north/LOAD00000001.csv"])
def test_a_segment_of_a_parallel_load_loses_to_the_changes(shop, name):
    configure(shop)
    shop.put(FIRST, "Op,id,v\nU,1,new\nD,2,\n")
    shop.put(f"dms/{name}", "Op,id,v\nI,1,old\nI,2,old\nI,3,old\n")
    shop.ingest()
    assert values(shop) == {1: "new", 3: "old"}


@pytest.mark.parametrize("together", [False, True])
def test_changes_from_after_the_clocks_went_back_win(shop, together):
    configure(shop)
    for number, name in enumerate(["015500000", "010500000", "015600000"]):
        os.utime(shop.put(f"dms/2026/11/01/20261101-{name}.csv", f"Op,id,v\nU,{number // 2},{number}\n"), (number,) * 2)
        if not (number or together):
            shop.ingest()
    with pytest.raises(DataError, match=r"20261101-010500000.csv: .*some clocks show twice.*timezone"):
        shop.ingest()
    configure(shop, {"dms": {"timezone": "America/New_York"}})
    shop.ingest()
    shop.put("dms/2026/11/01/20261101-020100000.csv", "Op,id,v\nU,1,3\n")
    shop.ingest()
    assert values(shop) == {0: 1, 1: 3}


def test_a_late_file_of_a_task_in_utc_keeps_its_place_in_any_hour(shop):
    configure(shop, {"dms": {"timezone": "UTC"}})
    for name in ("015500000", "010500000"):
        shop.put(f"dms/20261101-{name}.csv", f"Op,id,v\nU,1,at {name}\n")
        shop.ingest()
    assert values(shop) == {1: "at 015500000"}


@pytest.mark.parametrize("when", ["next batch", "same batch", "same file"])
def test_a_column_that_is_dropped_from_files_with_no_header_stops_them_until_it_is_named(shop, when):
    configure(shop, {"columns": WITH_FAX})
    shop.put(LOAD, "1,555,Oslo\n2,556,Oslo\n")
    shop.put(FIRST, "U,1,555,Molde\n" + "U,2,Bergen\n" * (when == "same file"))
    if when == "next batch":
        shop.ingest()
    shop.put(SECOND, "U,2,Bergen\n")
    with pytest.raises(DataError, match=r"has fewer fields than the rows before it.*`dropped`"):
        shop.ingest()
    configure(shop, {"columns": WITH_FAX}, dropped=["fax"])
    shop.ingest()
    assert (values(shop), "fax" in shop.table.schema.names) == ({1: "Molde", 2: "Bergen"}, False)
    shop.put(THIRD, "U,2\n")
    with pytest.raises(DataError, match="fewer fields"):
        shop.ingest()


def test_a_first_file_that_is_short_of_the_loaded_tables_columns_stops_the_source(shop):
    configure(shop, {"columns": WITH_FAX}, initial_load={"files": "export"})
    shop.put("export/a.csv", "id,fax,v\n2,ext 556,Oslo\n")
    shop.put(FIRST, "U,2,Bergen\n")
    shop.load()
    with pytest.raises(DataError, match="does not say which it lacks"):
        shop.ingest()
    configure(shop, {"columns": WITH_FAX}, initial_load={"files": "export"}, dropped=["fax"])
    shop.ingest()
    assert values(shop) == {2: "Bergen"}


def test_a_new_tables_first_changes_may_lack_a_column_that_is_yet_to_come(shop):
    configure(shop, {"columns": {"id": "int64", "v": "string", "tier": "string"}})
    for name in (FIRST, SECOND):
        shop.put(name, f"I,1,{name}\n")
        shop.ingest()
    assert values(shop) == {1: SECOND}


def test_a_dropped_column_may_be_taken_off_the_list_instead(shop):
    configure(shop, {"columns": WITH_FAX})
    shop.put(FIRST, "I,1,555,Oslo\n")
    shop.ingest()
    configure(shop, {"columns": {"id": "int64", "v": "string"}}, dropped=["fax"])
    shop.put(SECOND, "U,1,Bergen\n")
    shop.ingest()
    assert values(shop) == {1: "Bergen"}


@pytest.mark.parametrize(("kind", "keys"), [("int64", [1, 2]), ("string", ["1", "2"])])
def test_a_load_with_the_operation_is_read_after_a_later_column_was_listed(shop, kind, keys):
    configure(shop, {"columns": {"id": kind, "v": "string", "tier": "string"}})
    shop.put(LOAD, "I,1,a\nI,2,b\n")
    shop.ingest()
    assert values(shop) == dict(zip(keys, "ab", strict=True))


@pytest.mark.parametrize(("has_operation", "rows"), [(True, {"1": "a"}), (False, {"I": "1"})])
def test_a_load_that_may_or_may_not_have_the_operation_stops_until_that_is_said(shop, has_operation, rows):
    columns = dict.fromkeys(["id", "v", "tier"], "string")
    configure(shop, {"columns": columns})
    shop.put(LOAD, "I,1,a\n")
    with pytest.raises(DataError, match="include_op_for_full_load"):
        shop.ingest()
    configure(shop, {"columns": columns, "dms": {"include_op_for_full_load": has_operation}})
    shop.ingest()
    assert values(shop) == rows


@pytest.mark.parametrize("header", ["", "id,v\n"])
def test_changes_with_no_operation_are_ordered_by_their_files(shop, header):
    configure(shop, {"columns": {"id": "string", "v": "string"}})
    for name, rows in {SECOND: "U,new\nX,new\n", FIRST: "X,old\n", LOAD: "U,loaded\nY,loaded\n"}.items():
        shop.put(name, header + rows)
        shop.ingest()
    assert values(shop) == {"U": "new", "X": "new", "Y": "loaded"}


@pytest.mark.parametrize(
    ("null_values", "stored"), [([], [None, None, "nil"]), (["nil"], ["NULL", "", None]), ([""], ["NULL", None, "nil"])]
)
def test_null_is_spelt_as_the_task_spells_it(shop, null_values, stored):
    configure(shop, {"null_values": null_values})
    shop.put(FIRST, "Op,id,v\nI,1,NULL\nI,2,\nI,3,nil\n")
    shop.ingest()
    assert shop.column("v") == stored


def test_a_value_that_the_log_did_not_have_keeps_the_stored_one(shop):
    source = {"unavailable_value": "?"}
    configure(shop, source)
    shop.put(LOAD, "id,N,v\n1,5,a\n2,6,b\n3,7,c\n")
    shop.put(FIRST, "Op,id,N,v\nU,1,?,x\nU,2,8,?\nU,1,?,?\nU,2,?,NULL\n")
    shop.ingest()
    configure(shop, source, columns={"N": "int64"})
    shop.put(SECOND, "Op,id,N,v\nU,3,-,?\nI,4,1,d\n")
    shop.ingest()
    configure(shop, source | {"null_values": ["-"]}, columns={"N": "int64"})
    replay_quarantine(shop.config)
    assert [row[:3] for row in shop.rows()] == [(1, 5, "x"), (2, 8, None), (3, None, "c"), (4, 1, "d")]
    configure(shop, source | {"transform": "SELECT * REPLACE (upper(v) AS v) FROM source"})
    shop.put(THIRD, "Op,id,N,v\nU,4,2,?\n")
    with pytest.raises(ConfigError, match="which its `transform` works on"):
        shop.ingest()


@pytest.mark.parametrize("declared_by", ["source", "table"])
def test_a_binary_column_is_read_from_hexadecimal(shop, declared_by):
    columns = {"columns": {"id": "int64", "v": "binary"}}
    configure(shop, columns) if declared_by == "source" else configure(shop, **columns)
    shop.put(FIRST, "Op,id,v\nI,1,00FF10\nI,2,\nI,3,1234\n")
    shop.ingest()
    assert values(shop) == {1: b"\x00\xff\x10", 2: None, 3: b"\x124"}


def test_only_the_tables_own_rows_are_taken_from_files_of_transactions(shop):
    source = {"columns": {"id": "int64", "v": "string"}}
    configure(shop, source)
    shop.put(LOAD, "1,old\n2,old\n")
    shop.put("dms/CDC_TXN-20260301090005100.csv", 'U,orders,shop,1,"a\nb"\nI,items,shop,2,x,y,z\nD,orders,shop,2,old\n')
    shop.ingest()
    shop.put("dms/CDC_TXN-20260301090006100.csv", "D,items,shop,1\n")
    with pytest.raises(DataError, match="has no change of a table called 'orders'"):
        shop.ingest()
    configure(shop, source | {"dms": {"table": "shop.orders"}})
    shop.put("dms/CDC_TXN-20260301090007100.csv", "D,orders,archive,1,\nI,orders,shop,3,c\n")
    shop.ingest()
    assert values(shop) == {1: "a\nb", 3: "c"}


def taken_folder(shop, days_ago=0):
    configure(shop)
    for name, rows in {LOAD: "id,v\n1,a\n2,a\n", FIRST: "Op,id,v\nU,1,b\nD,2,\nI,3,b\n"}.items():
        os.utime(shop.put(name, rows), (time.time() - days_ago * 86400,) * 2)
    shop.ingest()


@pytest.mark.parametrize(("then", "days_ago"), [("nothing", 0), ("changes", 0), ("a new load", 0), ("changes", 30)])
def test_a_truncate_stops_the_source_until_it_is_applied(shop, then, days_ago):
    taken_folder(shop, days_ago)
    shutil.rmtree(shop.folder / "dms")
    later = {LOAD: "id,v\n1,c\n2,c\n", SECOND: "Op,id,v\nI,4,c\n"}
    names = {"nothing": [], "changes": [SECOND], "a new load": [LOAD, SECOND]}[then]
    for name in names:
        shop.put(name, later[name])
    with pytest.raises(DataError, match=r"which is how DMS truncates.*--source dms --to truncated"):
        shop.ingest()
    move_source(shop.config, "dms", "truncated")
    (shop.folder / "dms").mkdir(exist_ok=True)
    shop.ingest()
    assert (values(shop), shop.ingest()) == (dict.fromkeys([[], [4], [1, 2, 4]][len(names)], "c"), [])


@pytest.mark.parametrize("is_new", [True, False])
def test_a_load_that_has_changed_stops_the_source_until_it_is_settled(shop, is_new):
    taken_folder(shop)
    shop.put(LOAD, "id,v\n1,a\n4,c\n")
    with pytest.raises(DataError, match=r"LOAD00000001.csv: has changed.*--to truncated.*`truncates: ignore`"):
        shop.ingest()
    move_source(shop.config, "dms", "truncated") if is_new else configure(shop, {"truncates": "ignore"})
    shop.ingest()
    configure(shop)
    assert (values(shop), shop.ingest()) == ({1: "a", 4: "c"} if is_new else {1: "b", 3: "b", 4: "c"}, [])


def test_a_delete_with_no_header_may_end_after_its_key(shop):
    configure(shop, {"columns": WITH_FAX})
    for name, rows in {LOAD: "1,5,a\n2,6,a\n3,7,a\n", FIRST: "D,2\n", SECOND: "U,1,5,b\nD,3\nU,1,5,c\n"}.items():
        shop.put(name, rows)
        shop.ingest()
    assert values(shop) == {1: "c"}


@pytest.mark.parametrize("cause", ["the oldest expired", "compressed", "ignored"])
def test_files_that_go_for_another_reason_are_no_truncate(shop, cause):
    taken_folder(shop)
    configure(shop, {"truncates": "ignore" if cause == "ignored" else None})
    if cause == "compressed":
        shop.put(f"{FIRST}.gz", gzip.compress((shop.folder / FIRST).read_bytes()))
    for name in [LOAD] if cause == "the oldest expired" else [LOAD, FIRST]:
        (shop.folder / name).unlink()
    shop.put(SECOND, "Op,id,v\nI,4,c\n")
    shop.ingest()
    assert values(shop) == {1: "b", 3: "b", 4: "c"}


def test_a_mended_file_with_no_time_in_its_name_keeps_its_place(shop):
    configure(shop)
    shop.put("dms/cdc1.csv", "Op,id,v\nI,1,old\nI,2,tpyo\n")
    shop.put("dms/cdc2.csv", "Op,id,v\nU,1,new\n")
    shop.ingest()
    shop.put("dms/cdc1.csv", "Op,id,v\nI,1,old\nI,2,typo\n")
    shop.ingest()
    assert values(shop) == {1: "new", 2: "typo"}


@pytest.mark.parametrize("header", ["Op,id,v\n", ""])
def test_the_word_null_in_quotes_is_text(shop, header):
    configure(shop, {"columns": {"id": "int64", "v": "string"}})
    shop.put(FIRST, header + 'I,1,NULL\nI,2,"NULL"\n')
    shop.ingest()
    assert shop.column("v") == [None, "NULL"]
