import json

import pytest

from lakewright.errors import DataError, StorageError
from lakewright.ingest.loop import ingest_table
from lakewright.ingest.quarantine.replay import drop_quarantine, quarantined_rows, replay_quarantine
from lakewright.ingest.sink import TableSink
from lakewright.ingest.validation import check_table

HEADER = "id,seq,n\n"


def good(start, count):
    return "".join(f"{key},1,1\n" for key in range(start, start + count))


@pytest.fixture
def loaded(shop):
    shop.put("export/a.csv", HEADER + "1,5,0\n")
    shop.load()
    return shop


@pytest.mark.parametrize("kind", ["copy_on_write", "merge_on_read"])
def test_a_null_ordering_value_is_set_aside_and_the_other_row_lands(shop, kind):
    shop.configure(type=kind)
    shop.put("export/a.parquet", {"id": [1], "seq": [5], "v": ["a"]})
    shop.load()
    shop.put("changes/a.parquet", {"id": [1, 2], "seq": [None, 6], "v": ["b", "c"]})
    (result,) = ingest_table(TableSink(shop.config))

    assert (result.rows, result.quarantined, result.lag) == (1, 1, 0)
    assert shop.rows() == [(1, 5, "a"), (2, 6, "c")]
    (row,) = quarantined_rows(shop.config)
    assert row.rejected.position == "changes/a.parquet: row 1"
    assert row.rejected.reason == "the ordering column 'seq' is null"
    assert json.loads(row.rejected.raw) == {"id": 1, "seq": None, "v": "b"}
    assert shop.ingest() == []


@pytest.mark.parametrize("transform", [None, "SELECT id, seq, n * 1 AS n FROM source"])
def test_every_kind_of_bad_csv_row_is_kept_as_it_was_written(loaded, transform):
    loaded.configure(drops={"transform": transform})
    loaded.put("changes/a.csv", HEADER + good(10, 3) + '2,1,"x,y"\n,1,1\n3,1\n4,1,1,1\n' + good(20, 3))
    loaded.ingest()
    assert loaded.column("id") == [1, 10, 11, 12, 20, 21, 22]
    assert sorted(loaded.quarantined()) == [
        ("changes/a.csv: line 7", b"3,1"),
        ("changes/a.csv: line 8", b"4,1,1,1"),
        ("changes/a.csv: row 4", b'2,1,"x,y"'),
        ("changes/a.csv: row 5", b",1,1"),
    ]


def test_a_broken_json_line_spoils_only_itself_and_only_once(loaded):
    text = '{"id": 2, "seq": 1}\n{"id": 3, "seq\n[4]\n{"id": 5, "seq": 1}\n'
    loaded.put("changes/a.jsonl", text)
    loaded.ingest()
    loaded.put("changes/a.jsonl", text + '{"id": 6, "seq": 1}\n')
    loaded.ingest()
    assert loaded.column("id") == [1, 2, 5, 6]
    assert loaded.quarantined() == [("changes/a.jsonl: line 2", b'{"id": 3, "seq'), ("changes/a.jsonl: line 3", b"[4]")]


def test_a_row_on_which_the_transform_fails_is_replayed_once_that_is_mended(loaded):
    loaded.configure(drops={"transform": "SELECT id, seq, code::INT AS n FROM source"})
    loaded.put("changes/a.csv", "id,seq,code\n2,1,7\n3,1,#8\n4,1,9\n")
    loaded.ingest()
    assert loaded.quarantined() == [("changes/a.csv: row 2", b"3,1,#8")]

    commits = len(loaded.table.history())
    assert [(each.released, each.remaining) for each in replay_quarantine(loaded.config)] == [(0, 1)]
    assert len(loaded.table.history()) == commits

    loaded.configure(drops={"transform": "SELECT id, seq, ltrim(code, '#')::INT AS n FROM source"})
    assert [(each.released, each.remaining) for each in replay_quarantine(loaded.config)] == [(1, 0)]
    assert loaded.column("n") == [0, 7, 8, 9]


@pytest.mark.parametrize("ordering", [None, "seq"])
def test_a_replayed_row_beats_older_rows_but_no_newer_row_or_delete(shop, ordering):
    table = {"ordering": ordering, "delete_marker": "gone"}
    shop.configure(**table)
    shop.put("export/a.csv", HEADER + good(1, 3))
    shop.load()
    shop.put("changes/a.csv", HEADER + "1,1,?\n2,1,?\n3,1,?\n4,1,many\n" + good(10, 4))
    shop.ingest()
    shop.put("changes/b.csv", "id,seq,n,gone\n2,1,22,false\n3,1,,true\n")
    shop.ingest()

    shop.configure(drops={"null_values": ["?"]}, **table)
    (report,) = replay_quarantine(shop.config)
    assert (report.released, report.ignored, report.remaining) == (3, 2, 1)
    assert [row[:3] for row in shop.rows()][:3] == [(1, 1, None), (2, 1, 22), (10, 1, 1)]
    assert shop.quarantined() == [("changes/a.csv: row 4", b"4,1,many")]
    assert [each.released for each in drop_quarantine(shop.config)] == [1]
    assert shop.quarantined() == []


@pytest.mark.slow
@pytest.mark.parametrize(("bad", "fine"), [(1, 0), (2, 1), (11, 89), (3_000, 0)])
def test_a_batch_that_is_largely_bad_stops_its_source(loaded, bad, fine):
    loaded.put("changes/a.csv", HEADER + "".join(f"{key},1,x{key}\n" for key in range(bad)) + good(5_000, fine))
    with pytest.raises(DataError, match=r"a.csv: row 1, column 'n': the value.*max_bad_share") as refusal:
        loaded.ingest()
    assert refusal.value.values == "'x0'"
    assert (loaded.column("id"), loaded.quarantined()) == ([1], [])
    assert "max_bad_share" in check_table(loaded.config).problems[0]


def test_a_failed_commit_leaves_neither_rows_nor_quarantine(loaded, monkeypatch):
    def refuse(*arguments, **named):
        raise StorageError("The disk is full.")

    loaded.put("changes/a.csv", HEADER + "2,1,x\n3,1,1\n")
    with monkeypatch.context() as patch:
        patch.setattr("lakewright.commit.builder.commit_record", refuse)
        with pytest.raises(StorageError):
            loaded.ingest()
    assert (loaded.column("id"), loaded.quarantined()) == ([1], [])
    loaded.ingest()
    assert (loaded.column("id"), len(loaded.quarantined())) == ([1, 3], 1)


@pytest.mark.slow
def test_the_checkpoint_does_not_grow_with_the_batches_that_set_rows_aside(loaded):
    loaded.configure(drops={"max_batch_files": 1})
    for number in range(20):
        loaded.put(f"changes/{number}.parquet", {"id": [number, 1], "seq": [None, 1]})
    sizes = [len(loaded.table.checkpoints()["drops:quarantine"]) for _ in ingest_table(TableSink(loaded.config))]
    assert max(sizes) < 2 * sizes[0]
    assert [position for position, _ in loaded.quarantined()] == [f"changes/{n}.parquet: row 1" for n in range(20)]


def test_a_value_that_cannot_name_a_partition_spoils_only_its_row(shop):
    shop.configure(partition_by="region")
    shop.put("changes/a.csv", f"id,seq,region\n1,1,eu\n2,1,{'x' * 300}\n3,1,a\0b\n4,1,us\n")
    shop.ingest()
    assert {1, 4} <= set(shop.column("id"))
    assert "changes/a.csv: row 2" in dict(shop.quarantined())


def test_the_quarantine_outlives_upkeep_and_is_rewound_with_its_table(loaded):
    loaded.put("changes/0.csv", HEADER + "2,1,x\n1,6,1\n")
    loaded.ingest()
    maintenance = loaded.table.maintenance
    saved = loaded.table.history()[-1].requested
    maintenance.savepoint(saved)
    for number in (1, 2):
        loaded.put(f"changes/{number}.csv", HEADER + f"2,1,y\n1,{6 + number},1\n")
        loaded.ingest()
    maintenance.compact()
    maintenance.clean(retain_commits=1)
    assert len(loaded.quarantined()) == 3

    maintenance.restore(saved)
    assert loaded.quarantined() == [("changes/0.csv: row 1", b"2,1,x")]
    assert loaded.ingest() == [("changes/1.csv", "changes/2.csv")]
    assert len(loaded.quarantined()) == 3


@pytest.mark.slow
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("top", ["", "\ufeff", 'A "title\n\n'])
def test_a_csv_row_is_kept_byte_for_byte_whatever_lines_are_passed_over(loaded, top, end):
    loaded.configure(drops={"max_bad_share": 1})
    bad = ['"2","1","é",', '3, 1,"two\nlines ""quoted""",', '"",1,1,""', '5,1,5" nails,']
    passed_over = ["", ",,,", "id,seq,n,", "9,1"]
    lines = ["id,seq,n,", *(line for pair in zip(passed_over, bad, strict=True) for line in (*pair, "7,1,1,"))]
    loaded.put("changes/a.csv", top + end.join(lines))
    loaded.ingest()
    rows = {position: raw.decode() for position, raw in loaded.quarantined() if "row" in position}
    assert rows == {f"changes/a.csv: row {2 * number + 1}": line for number, line in enumerate(bad)}


def test_bad_rows_far_into_a_large_csv_file_are_kept_as_written(loaded):
    loaded.put("changes/a.csv", HEADER + good(10, 65_535) + '"2",1,x\n\n,"1",1\n' + good(10, 70_000) + '3,1,"y"\n')
    loaded.ingest()
    assert [raw for _, raw in loaded.quarantined()] == [b'"2",1,x', b',"1",1', b'3,1,"y"']


def test_rows_of_several_sources_are_replayed_in_the_order_in_which_they_came(shop):
    def configure(**settings):
        sources = {name: {"files": f"{name}/*", **settings} for name in "ab"}
        shop.configure(ordering=None, initial_load=None, sources=sources, columns={"n": "int64"})

    configure()
    (shop.folder / "b").mkdir()
    for seq, rows in enumerate([("a", 1), ("b", 1), ("b", 2), ("a", 2)]):
        shop.put(f"{rows[0]}/{seq}.csv", HEADER + f"{rows[1]},{seq},?\n9,0,0\n")
        shop.ingest()
    configure(null_values=["?"])
    assert [each.released for each in replay_quarantine(shop.config)] == [2, 2]
    assert shop.column("seq") == [1, 3, 0]


@pytest.mark.parametrize("is_one_file", [False, True])
@pytest.mark.parametrize("words", [["old", "new"], ["new", "old"]])
def test_rows_that_are_replayed_in_separate_runs_keep_their_order(shop, is_one_file, words):
    settings = {"ordering": None, "columns": {"n": "int64"}}
    shop.configure(**settings)
    old, new = good(2, 3) + "1,1,old\n", good(5, 3) + "1,2,new\n"
    shop.feed(*(HEADER + rows for rows in ([old + new] if is_one_file else [old, new])))
    for count in (1, 2):
        shop.configure(**settings, drops={"null_values": words[:count]})
        assert [report.released for report in replay_quarantine(shop.config)] == [1]
    assert shop.rows()[0] == (1, 2, None)
