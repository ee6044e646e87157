"""A row's values reach no error that is stored or sent, and a dropped row leaves the table's folder."""

import traceback

import pyarrow.parquet as pq
import pytest

from lakewright.errors import InputError, StorageError
from lakewright.ingest.positions import source_positions
from lakewright.ingest.quarantine.replay import drop_quarantine, quarantined_rows, replay_quarantine
from lakewright.storage.local import LocalStorage

CARD = "4111-1111"
HEADER = "id,seq,n,card\n"
EXCLUDING = {"transform": "SELECT * EXCLUDE (card) FROM source"}

# By the place that its error names: a file, and the source's settings.
BAD_FILES = [
    ("line 2", "a.csv", f'{HEADER}2,1,1,"{CARD}\n3,1,1,x\n', EXCLUDING),
    ("line 2", "a.csv", f'{HEADER}2,1,1,"{CARD}"x\n', EXCLUDING),
    ("line 2", "a.csv", f"{HEADER}2,1,{CARD}\n", EXCLUDING),
    ("line 2", "a.csv", f"{HEADER}2,1,1,{CARD}é\n".encode("cp1252"), EXCLUDING),
    ("row 1, column 'n'", "a.csv", f"id,seq,n\n2,1,{CARD}\n", {}),
    ("row 1, the ordering column 'seq'", "a.csv", "id,seq\n41111111,\n", {}),
    ("column 'm'.*row 3", "a.csv", f"id,seq,m\n2,1,1\n3,1,1\n4,1,x{CARD}\n", {}),
    ("column 'm'", "a.csv", "id,seq,m\n2,1,01/03/4111\n", {}),
    ("column 'm'", "a.csv", 'id,seq,m\n2,1,"4111,5"\n', {}),
    ("no header", "a.csv", f"2,1,1,{CARD}\n", {}),
    ("fields 1 and 2", "a.csv", f"{CARD},{CARD}\n", EXCLUDING),
    ("`transform` failed", "a.csv", f"2,1,c{CARD}\n", {"transform": "SELECT card AS id FROM source"}),
    ("row 1.*Conversion", "a.csv", f"{HEADER}2,1,1,{CARD}\n", {"transform": "SELECT id, seq, card::INT n FROM source"}),
    ("row 1", "a.csv", f"{HEADER}2,1,1,{CARD}\n", {"transform": "SELECT id, seq, error(card) n FROM source"}),
    ("not valid JSON", "a.json", f'[{{"id": 2, "seq": 1, "card": "{CARD}" x}}]', {}),
    ("not valid JSON", "a.jsonl", f'{{"id": 2, "seq": 1, "card": "{CARD}', {}),
    ("row 1, Column 'n'", "a.parquet", {"id": [2], "seq": [1], "n": [b"4111"]}, {}),
    ("row 1 has an operation", "a.csv", f"Op,id,seq\n{CARD},2,1\n", {"format": "dms"}),
]


@pytest.fixture
def loaded(shop):
    shop.put("export/a.csv", "id,seq,n\n1,5,0\n")
    shop.load()
    return shop


def as_logged(error):
    """Return the messages of the error's whole chain, which Python and Dagster print."""
    lines = traceback.format_exception(error, limit=0)
    return "".join([*lines, repr(error)])


@pytest.mark.parametrize(("place", "name", "content", "settings"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_an_error_gives_the_place_and_no_value(loaded, place, name, content, settings):
    loaded.configure(drops=settings)
    loaded.put(f"changes/{name}", content)
    with pytest.raises(InputError, match=f"changes/{name}: .*{place}") as refusal:
        loaded.ingest()
    assert "4111" not in as_logged(refusal.value)


@pytest.mark.parametrize("first", [CARD, "c4111"])
@pytest.mark.parametrize("settings", [{}, {"transform": "FROM source"}, {"format": "dms"}], ids=str)
def test_the_first_row_of_a_file_with_no_header_is_not_quoted_as_names(shop, settings, first):
    shop.configure(drops=settings)
    shop.put("changes/a.csv", f"{first},b\n1,2\n")
    with pytest.raises(InputError) as refusal:
        shop.ingest()
    assert "4111" not in as_logged(refusal.value).replace(str(shop.folder), "")


def test_the_quarantine_is_told_the_value(loaded):
    loaded.put("changes/a.csv", f"id,seq,n\n2,1,{CARD}\n3,1,1\n")
    loaded.ingest()
    (row,) = quarantined_rows(loaded.config)
    assert CARD in row.rejected.reason


def stored_lines(shop):
    """Return the raw rows of every quarantine file in the table's folder, whichever commit wrote it."""
    files = [*shop.folder.rglob("quarantine-*"), *shop.folder.rglob(".draft-*/*")]
    return {raw.decode() for file in files for raw in pq.ParquetFile(file).read()["raw"].to_pylist()}


def set_aside(shop, name, *lines):
    shop.put(name, "id,seq,n\n" + "".join(f"{line}\n9,1,1\n" for line in lines))
    shop.ingest()


def test_dropping_erases_the_rows_from_earlier_side_files_too(loaded):
    for key in (2, 3, 4):
        set_aside(loaded, f"changes/{key}.csv", f"{key},1,x")
    (first, *_) = sorted(loaded.folder.rglob("quarantine-*"))
    loaded.put(first.parent / ".draft-of-a-killed-writer" / "content", first.read_bytes())
    assert stored_lines(loaded) == {"2,1,x", "3,1,x", "4,1,x"}

    drop_quarantine(loaded.config)
    assert (stored_lines(loaded), loaded.quarantined()) == (set(), [])


def test_a_restore_brings_back_a_replayed_row_and_no_dropped_one(loaded):
    set_aside(loaded, "changes/a.csv", "2,1,x", "3,1,?")
    saved = loaded.table.maintenance.savepoint().commit
    loaded.configure(drops={"null_values": ["?"]})
    replay_quarantine(loaded.config)
    drop_quarantine(loaded.config)
    assert stored_lines(loaded) == {"3,1,?"}

    loaded.table.maintenance.restore(saved)
    assert [raw for _, raw in loaded.quarantined()] == [b"3,1,?"]
    assert [each.quarantined for each in source_positions(loaded.config)] == [0, 1]
    assert [(each.released, each.remaining) for each in replay_quarantine(loaded.config)] == [(1, 0)]
    assert loaded.column("id") == [1, 3, 9]


def test_dropping_erases_replayed_rows_that_no_savepoint_needs(loaded):
    set_aside(loaded, "changes/a.csv", "3,1,?")
    loaded.configure(drops={"null_values": ["?"]})
    replay_quarantine(loaded.config)
    assert stored_lines(loaded) == {"3,1,?"}
    assert drop_quarantine(loaded.config) == []
    assert stored_lines(loaded) == set()


def test_dropping_one_source_spares_the_others(loaded):
    loaded.configure(sources={name: {"files": f"{name}/*"} for name in "ab"})
    (loaded.folder / "b").mkdir()
    set_aside(loaded, "a/1.csv", "2,1,x", "3,1,x")
    set_aside(loaded, "b/1.csv", "3,1,x", "4,1,x")
    drop_quarantine(loaded.config, "a")
    assert stored_lines(loaded) == {raw.decode() for _, raw in loaded.quarantined()} == {"3,1,x", "4,1,x"}


@pytest.mark.parametrize("files_erased", [0, 1, 2])
def test_a_drop_that_was_interrupted_is_finished_by_the_next(loaded, monkeypatch, files_erased):
    for key in (2, 3, 4):
        set_aside(loaded, f"changes/{key}.csv", f"{key},1,x")
    replace, calls = LocalStorage.replace_if_match, iter(range(files_erased))

    def failing(self, path, *arguments):
        if "quarantine-" in path and next(calls, None) is None:
            raise StorageError("The disk is full.")
        return replace(self, path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "replace_if_match", failing)
        with pytest.raises(StorageError):
            drop_quarantine(loaded.config)
    assert [each.released for each in drop_quarantine(loaded.config)] == [3]
    assert stored_lines(loaded) == set()


def test_a_damaged_quarantine_can_be_dropped(loaded):
    set_aside(loaded, "changes/a.csv", "2,1,x")
    (file,) = loaded.folder.rglob("quarantine-*")
    file.write_bytes(CARD.encode())
    assert [each.released for each in drop_quarantine(loaded.config)] == [1]
    assert CARD.encode() not in file.read_bytes()
