import json
import sqlite3
from contextlib import closing

import pytest

from lakewright.config.column_names import clean_name
from lakewright.errors import ConfigError, DataError
from lakewright.ingest.verification import verify_table


def stored(shop):
    return shop.table.scan().to_arrow().sort_by("id").drop_columns(["id", "seq"]).to_pydict()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Größe", "Grosse"),
        ("cafe\u0301", "cafe"),
        ("2fa", "_2fa"),
        ("user-agent", "user_agent"),
        ("price ($)", "price"),
        ("цена", "tsena"),
        ("名前", "MingQian"),
        ("%", "percent"),
    ],
)
def test_a_stored_name_follows_from_the_sources(name, expected):
    assert (clean_name(name), clean_name(expected)) == (expected, expected)


@pytest.mark.parametrize("transform", [None, 'SELECT * FROM source WHERE "Größe"."user-agent"[1]."2fa" > 0'])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_columns_and_nested_keys_get_their_stored_names(shop, suffix, transform):
    shop.configure(drops={"transform": transform})
    for key in (1, 2):
        row = {"id": key, "seq": 1, "2fa": True, "Größe": {"user-agent": [{"2fa": key}]}}
        shop.feed(json.dumps(row) + "\n" if suffix == "jsonl" else {n: [v] for n, v in row.items()}, suffix=suffix)
    assert stored(shop) == {"_2fa": [True] * 2, "Grosse": [{"user_agent": [{"_2fa": key}]} for key in (1, 2)]}


def test_settings_may_spell_a_column_as_the_source_does(shop):
    roles = {"key": "Nº", "ordering": "1st seen", "partition_by": "day(1st seen)", "delete_marker": "gelöscht?"}
    shop.configure(**roles, columns={"Größe": "string"}, drops={"time_formats": {"1st seen": "%d/%m/%Y %H"}})
    header = "Nº,1st seen,Größe,gelöscht?\n"
    shop.feed(header + "1,01/03/2026 10,42,false\n2,01/03/2026 10,43,false\n", header + "2,02/03/2026 10,,true\n")
    assert shop.table.scan(columns=["No", "Grosse"]).to_arrow().to_pylist() == [{"No": 1, "Grosse": "42"}]


@pytest.mark.parametrize("batch_files", [1, 9])
@pytest.mark.parametrize(
    ("first", "second"),
    [("price ($)", "price (€)"), ("price", "price (€)"), ("price ($)", "price"), ("Maße", "Masse"), ("事", "是")],
)
def test_two_names_never_share_a_column(shop, first, second, batch_files):
    shop.configure(drops={"max_batch_files": batch_files})
    shop.put("changes/a.csv", f"id,seq,{first}\n1,1,10\n")
    shop.put("changes/b.csv", f"id,seq,{second}\n2,1,x\n")
    shop.ingest()
    shop.feed(f"id,seq,{second},{first}\n3,1,y,30\n")
    assert list(stored(shop).values()) == [[10, None, 30], [None, "x", "y"]]


def test_alike_names_in_one_file_keep_their_own_settings(shop):
    shop.configure(columns={"price (€)": "string"}, drops={"columns": {"Sales %": "float64"}})
    shop.feed("id,seq,price ($),price (€),Sales %,Sales\n1,1,1,2,03,04\n")
    assert stored(shop) == {"price_dollar": [1], "price": ["2"], "Sales_percent": [3.0], "Sales": ["04"]}


def test_a_setting_cannot_take_the_column_of_another_name(shop):
    shop.feed("id,seq,price ($),price (€)\n1,1,1,2\n")
    shop.configure(columns={"price (€)": "int64"})
    with pytest.raises(ConfigError, match="call it 'price_euro'"):
        shop.feed("id,seq,price ($),price (€)\n2,1,3,4\n")
    shop.configure(columns={"price_euro": "int64"})
    shop.ingest()
    assert stored(shop) == {"price": [1, 3], "price_euro": [2, 4]}


def test_another_source_may_use_the_stored_name(shop):
    shop.put("export/a.csv", "id,seq,Größe\n1,1,10\n")
    shop.load()
    shop.feed("id,seq,grosse\n2,1,20\n")
    assert stored(shop) == {"Grosse": [10, 20]}


def test_a_table_with_no_record_of_names_keeps_its_columns(shop, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lakewright.ingest.typing.spellings.Spellings.moves", lambda *_: [])
        shop.feed("id,seq,price ($)\n1,1,10\n")
    shop.feed("id,seq,price ($)\n2,1,20\n", "id,seq,price (€)\n3,1,30\n")
    assert stored(shop) == {"price": [10, 20, None], "price_euro": [None, None, 30]}


def test_a_databases_names_are_made_to_fit(shop):
    with closing(sqlite3.connect(shop.folder / "shop.db", isolation_level=None)) as database:
        database.execute('CREATE TABLE t (id INTEGER PRIMARY KEY, seq INT, "2fa" TEXT, "Maße" INT, "Masse" TEXT)')
        database.execute("INSERT INTO t VALUES (1, 1, 'a', 2, '03')")
    shop.configure(initial_load={"database": {"url": f"sqlite:///{shop.folder}/shop.db", "table": "t"}})
    shop.load()
    assert list(stored(shop).values()) == [["a"], [2], ["03"]]
    assert verify_table(shop.config).is_equal


def test_dms_names_are_made_to_fit(shop):
    shop.configure(drops={"format": "dms"})
    shop.put("changes/20260301-100000000.csv", "Op,id,seq,Größe\nI,1,1,2\n")
    shop.ingest()
    assert shop.column("Grosse") == [2]


def test_a_key_with_no_name_is_refused(shop):
    with pytest.raises(DataError, match="has a key that is empty"):
        shop.feed('{"id": 1, "seq": 1, "box": {"": 2}}\n', suffix="jsonl")
