"""A column that a source no longer has keeps its values, until `renamed` or `dropped` settles its fate."""

import io
import json

import fastavro
import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.ingest.quarantine.replay import replay_quarantine
from lakewright.ingest.source_columns import vanished_columns
from lakewright.ingest.validation import check_table
from lakewright.snapshot.snapshot import Snapshot


def vanished(shop):
    return vanished_columns(Snapshot.load(shop.table.context.storage), shop.config).get("drops", [])


def ingest(shop, *files, apart=True):
    """Each file is given as its lines, parted by slashes."""
    for lines in files:
        shop.put(f"changes/{len(list(shop.folder.glob('changes/*')))}.csv", lines.replace(" / ", "\n") + "\n")
        if apart:
            shop.ingest()
    shop.ingest()


def as_avro(row):
    fields = [{"name": name, "type": "long"} for name in row]
    fastavro.writer(file := io.BytesIO(), {"type": "record", "name": "row", "fields": fields}, [row])
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "email"),
    [
        ("1.csv", "id,seq\n1,2\n", "a@x"),
        ("1.parquet", {"id": [1], "seq": [2]}, "a@x"),
        ("1.avro", as_avro({"id": 1, "seq": 2}), "a@x"),
        ("1.json", '{"id": 1, "seq": 2}\n', None),
    ],
    ids=["csv", "parquet", "avro", "json"],
)
def test_a_column_that_a_file_lacks_keeps_its_value_but_a_missing_key_is_null(shop, name, content, email):
    shop.put("export/0.csv", "id,seq,email\n1,1,a@x\n")
    shop.load()
    shop.put(f"changes/{name}", content)
    shop.ingest()
    assert (shop.rows(), vanished(shop)) == ([(1, 2, email)], ["email"] if email else [])
    shop.put("changes/2.csv", "id,seq,email\n2,1,b@x\n")
    shop.ingest()
    assert vanished(shop) == []


@pytest.mark.parametrize("apart", [True, False])
def test_files_with_and_without_it_may_share_a_batch(shop, apart):
    shop.configure(partition_by="p", delete_marker="gone")
    files = ["id,seq,p,email / 1,1,a,a@x / 2,1,a,b@x", "id,seq,p / 1,3,b / 3,1,a", "id,seq,p,email / 1,2,a,late"]
    ingest(shop, *files, "id,gone / 2,true", apart=apart)
    assert (shop.column("p"), shop.column("email"), vanished(shop)) == (["b", "a"], ["a@x", None], [])


def test_a_structs_field_is_kept_and_can_be_renamed(shop):
    shop.put("changes/0.parquet", {"id": [1, 2], "seq": [1, 1], "at": [{"city": "Oslo", "zip": "0150"}] * 2})
    shop.put("changes/1.parquet", {"id": [1], "seq": [2], "at": [{"city": "Bergen", "code": "5003"}]})
    shop.ingest()
    assert (shop.column("at")[0], vanished(shop)) == ({"city": "Bergen", "zip": "0150", "code": "5003"}, ["at.zip"])
    shop.configure(renamed={"at.zip": "code"})
    shop.ingest()
    assert shop.column("at") == [{"city": "Bergen", "code": "5003"}, {"city": "Oslo", "code": "0150"}]


@pytest.mark.parametrize("apart", [True, False])
def test_renamed_makes_two_columns_one_and_takes_old_files(shop, apart):
    ingest(shop, "id,seq,note / 1,1,a / 2,1,b / 3,1,c", "id,seq,remark / 1,2,A / 2,2,", apart=apart)
    assert (shop.column("note"), vanished(shop)) == (["a", "b", "c"], ["note"])
    shop.configure(renamed={"note": "remark"}, columns={"note": "string"}, initial_load=None)
    assert (vanished(shop), check_table(shop.config).problems) == ([], [])
    assert (shop.ingest(), shop.ingest()) == ([()], [])
    assert shop.rows() == [(1, 2, "A"), (2, 2, None), (3, 1, "c")]
    ingest(shop, "id,seq,Note / 4,1,d")
    assert (shop.table.schema.names, shop.column("remark")[3], vanished(shop)) == (["id", "seq", "remark"], "d", [])
    with pytest.raises(lw.ConfigError, match=r"both 'note' and 'remark'.*take it off `renamed`"):
        ingest(shop, "id,seq,note,remark / 5,1,x,y")
    shop.configure()
    shop.ingest()
    assert shop.column("note") == [None, None, None, None, "x"]


def test_a_null_under_the_new_name_counts_even_if_no_value_has_come(shop):
    ingest(shop, "id,seq,note / 1,1,a / 2,1,b", "id,seq,remark / 1,2,")
    shop.configure(renamed={"note": "remark"})
    shop.ingest()
    assert shop.column("remark") == [None, "b"]


def test_a_rename_after_a_migration_loses_nothing(shop):
    ingest(shop, "id,seq,note / 1,1,a", "id,seq,remark / 2,1,B / 3,1,C", "id,seq,remark / 0,1,Z", apart=False)
    shop.table.migrate(shop.folder / "new")
    shop.configure(path="new", renamed={"note": "remark"})
    shop.ingest()
    assert shop.column("remark") == ["Z", "a", "B", "C"]


@pytest.mark.parametrize("stays_listed", [True, False])
def test_a_column_that_is_dropped_and_added_again_is_null_in_untouched_rows(shop, stays_listed):
    ingest(shop, "id,seq,fax / 1,1,old / 2,1,old", "id,seq / 2,2")
    shop.configure(dropped=["fax"])
    shop.ingest()
    assert (shop.rows(), vanished(shop)) == ([(1, 1), (2, 2)], [])
    if not stays_listed:
        shop.configure()
    ingest(shop, "id,seq,fax / 3,1,new")
    assert shop.column("fax") == [None, None, "new"]


@pytest.mark.parametrize("apart", [True, False])
def test_files_from_before_a_drop_do_not_bring_the_column(shop, apart):
    shop.configure(dropped="fax")
    ingest(shop, "id,seq,fax / 1,1,old", "id,seq,fax / 2,1,old", "id,seq / 3,1", "id,seq,fax / 4,1,new", apart=apart)
    assert shop.column("fax") == [None, None, None, "new"]


def test_a_key_keeps_its_name_and_the_remedy_works(shop):
    ingest(shop, "id,seq,n / 1,1,a")
    shop.configure(renamed={"id": "order_id"})
    with pytest.raises(lw.ContractError, match=r"`renamed: \{order_id: id\}`"):
        ingest(shop, "order_id,seq,n / 1,2,b")
    shop.configure(renamed={"id": "order_id"}, key="order_id")
    with pytest.raises(lw.ContractError, match=r"`renamed: \{order_id: id\}`"):
        shop.ingest()
    shop.configure(renamed={"order_id": "id"})
    shop.ingest()
    assert shop.rows() == [(1, 2, "b")]


def test_a_renamed_delete_marker_still_deletes(shop):
    shop.configure(delete_marker="deleted", renamed={"deleted": "removed"})
    ingest(shop, "id,seq,deleted / 1,1,false / 2,1,false", "id,seq,removed / 1,2,true")
    assert shop.rows() == [(2, 1, False)]


def test_a_declared_type_that_keeps_every_value_needs_no_new_table(shop):
    shop.configure(columns={"code": "int64"})
    ingest(shop, "id,seq,code / " + " / ".join(f"{id},1,12" for id in range(30)) + " / 30,1,A7")
    shop.configure(columns={"code": "string", "id": "string"})
    replay_quarantine(shop.config)
    assert (set(shop.column("code")), shop.table.schema.field("id").type) == ({"12", "A7"}, pa.string())


def test_an_inferred_integer_that_no_float_holds_widens_to_a_decimal(shop):
    for number, value in enumerate([2**60 + 1, 5.5]):
        shop.put(f"changes/{number}.json", json.dumps({"id": number, "seq": 1, "n": value}) + "\n")
        shop.ingest()
    assert shop.column("n") == [2**60 + 1, 5.5]


def test_a_batch_that_was_read_before_a_rename_does_not_bring_the_old_name_back(shop):
    ingest(shop, "id,seq,note / 1,1,a")
    table = shop.table
    with table.open_write("upsert", schema := table.schema) as write:
        table.alter_columns(renamed={"note": "remark"})
        with pytest.raises(lw.WriteConflictError, match="had its columns altered"):
            write.commit(read_for=schema)
    assert table.schema.names == ["id", "seq", "remark"]


def test_changes_that_lack_a_column_wait_for_the_load_that_has_it(shop):
    shop.put("export/a.csv", "id,seq,email\n1,1,a@x\n")
    with pytest.raises(lw.errors.ConfigError, match=r"lack the column 'email'.*`lakewright load orders` first"):
        ingest(shop, "id,seq / 1,2")
    shop.load()
    shop.ingest()
    assert shop.rows() == [(1, 2, "a@x")]


def test_changes_need_not_wait_for_a_load_that_lacks_the_column_too(shop):
    shop.put("export/a.csv", "id,seq\n1,1\n")
    ingest(shop, "id,seq,email / 2,2,b@x", "id,seq / 1,2")
    assert shop.rows() == [(1, 2, None), (2, 2, "b@x")]
