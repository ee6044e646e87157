import gzip
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lakewright.errors import ConfigError, ContractError, DataError, TableNotFoundError
from lakewright.ingest.loop import Ingestor, ingest_table, load_chunks
from lakewright.ingest.positions import move_source, source_positions
from lakewright.ingest.sink import TableSink
from lakewright.ingest.validation import check_table
from lakewright.sources.registry import open_source

HEADER = "id,seq,status\n"
CHANGES = ["changes/a.csv", "changes/b.csv", "changes/c.csv"]


def test_a_second_run_writes_nothing(shop):
    shop.put("export/a.parquet", {"id": [1, 2], "seq": [1, 1], "status": ["new", "new"]})
    shop.put("export/_SUCCESS", "done")
    shop.put("changes/a.csv", HEADER + "1,2,paid\n")
    shop.put("changes/b.jsonl.gz", gzip.compress(b'{"id": 3, "seq": 1, "status": "new"}\n'))

    assert shop.load() == [("export/a.parquet",)]
    assert shop.ingest() == [("changes/a.csv", "changes/b.jsonl.gz")]
    history = shop.table.history()
    assert shop.load() == shop.ingest() == []
    assert shop.table.history() == history
    assert shop.rows() == [(1, 2, "paid"), (2, 1, "new"), (3, 1, "new")]


@pytest.mark.parametrize("ordering", [None, "seq"])
def test_a_load_after_its_stream_overwrites_no_change_and_revives_no_row(shop, ordering):
    shop.configure(ordering=ordering, delete_marker="deleted")
    shop.put("changes/a.csv", "id,seq,status,deleted\n1,1,changed,false\n2,1,,true\n")
    assert shop.ingest() == [("changes/a.csv",)]
    shop.put("export/a.csv", HEADER + "1,1,exported\n2,1,exported\n3,1,exported\n")
    assert shop.ingest() == []
    assert shop.load() == [("export/a.csv",)]
    assert [row[:3] for row in shop.rows()] == [(1, 1, "changed"), (3, 1, "exported")]


def test_a_renamed_file_is_not_taken_again_but_the_same_rows_written_anew_are(shop):
    first = shop.put("changes/a.csv", HEADER + "1,1,new\n")
    os.utime(first, (5, 5))
    shop.ingest()
    first.rename(first.with_name("done.csv"))
    assert shop.ingest() == []
    shop.put("changes/b.csv", HEADER + "1,1,new\n")
    assert shop.ingest() == [("changes/b.csv",)]


def test_a_file_rewritten_with_its_old_size_and_time_is_taken_again(shop):
    os.utime(shop.put("changes/a.csv", HEADER + "1,1,new\n"), (5, 5))
    shop.ingest()
    os.utime(shop.put("changes/a.csv", HEADER + "1,2,end\n"), (5, 5))
    shop.ingest()
    assert shop.rows() == [(1, 2, "end")]


def test_a_late_file_with_an_early_name_and_time_is_taken(shop):
    shop.put("changes/b.csv", HEADER + "1,1,new\n")
    shop.ingest()
    os.utime(shop.put("changes/a.csv", HEADER + "2,1,new\n"), (0, 0))
    assert shop.ingest() == [("changes/a.csv",)]


def test_a_copied_project_and_a_touched_file_do_not_replay(shop, tmp_path):
    shop.put("changes/a.csv", HEADER + "1,1,new\n")
    shop.ingest()
    shop.folder = shutil.copytree(shop.folder, tmp_path / "copy", copy_function=shutil.copy)
    shop.configure(drops={"files": str(shop.folder / "changes")})
    (shop.folder / "changes/a.csv").touch()
    assert shop.ingest() == []


def test_a_file_rewritten_with_the_same_size_and_time_is_taken_again(shop):
    path = shop.put("changes/a.csv", HEADER + "1,1,aaa\n")
    before = path.stat()
    shop.ingest()
    os.utime(shop.put("changes/a.csv", HEADER + "1,2,bbb\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shop.ingest() == [("changes/a.csv",)]
    assert shop.rows() == [(1, 2, "bbb")]


@pytest.mark.slow
def test_a_file_that_grew_gives_only_its_new_rows_and_the_one_that_was_cut(shop):
    shop.put("changes/a.csv", HEADER + "1,1,old\n2,1,ship")
    shop.put("changes/b.csv", HEADER + "1,1,newer\n")
    shop.ingest()
    shop.put("changes/a.csv", HEADER + "1,1,old\n2,1,shipped\n3,1,new\n")
    shop.ingest()
    assert shop.column("status") == ["newer", "shipped", "new"]


@pytest.mark.parametrize("name", ["b.parquet", "b.csv.gz", "b.jsonl"])
def test_a_half_written_file_is_refused_then_taken_when_whole(shop, name):
    shop.put("changes/a.csv", HEADER + "1,1,new\n")
    shop.ingest()
    content = {
        "b.parquet": {"id": [2], "seq": [1]},
        "b.csv.gz": gzip.compress(b"id,seq\n2,1\n"),
        "b.jsonl": '{"id": 2, "seq": 1, "status": null}\n',
    }
    whole = shop.put(f"changes/{name}", content[name]).read_bytes()
    shop.put(f"changes/{name}", whole[:-9] + b"\n")
    with pytest.raises(DataError, match=f"source 'drops': changes/{name}: "):
        shop.ingest()
    shop.put(f"changes/{name}", whole)
    shop.ingest()
    assert shop.column("id") == [1, 2]


def test_a_file_that_changes_while_it_is_read_is_left_for_the_next_run(shop):
    shop.put("export/a.csv", HEADER + "1,1,new\n")
    shop.load()
    shop.put("changes/a.csv", HEADER + "2,1,new\n")
    shop.put("changes/b.csv", HEADER + "3,1,new\n")
    ingestor = Ingestor(open_source(shop.config.sources["drops"]), TableSink(shop.config))
    assert ingestor.prefetch()
    shop.put("changes/a.csv", HEADER + "2,1,new\n4,")

    assert [batch.files for batch in iter(ingestor.commit_next, None)] == [("changes/b.csv",)]
    assert shop.column("id") == [1, 3]


@pytest.mark.parametrize("transform", [None, "SELECT * FROM source WHERE seq > 0"])
def test_ties_go_to_file_order_then_row_order(shop, transform):
    shop.configure(drops={"transform": transform})
    for number in (10, 9):
        shop.put(f"changes/{number}.csv", HEADER + "".join(f"{row % 2},1,{number}-{row}\n" for row in range(70_000)))
    shop.ingest()
    assert shop.column("status") == ["10-69998", "10-69999"]


def test_each_step_commits_one_bounded_batch(shop):
    shop.configure(drops={"max_batch_size": 50})
    for number in range(5):
        shop.put(f"changes/{number}.csv", HEADER + f"{number},1,new\n")
    batches = ingest_table(TableSink(shop.config))
    assert next(batches).instant.summary.rows_inserted == 2
    assert shop.column("id") == [0, 1]
    assert [len(batch.files) for batch in batches] == [2, 1]


def test_only_the_last_few_files_are_listed_in_the_checkpoint_itself(shop):
    shop.configure(drops={"max_batch_files": 4})
    for number in range(20):
        shop.put(f"changes/{number}.parquet", {"id": [number], "seq": [1]})
    assert len(shop.ingest()) == 5
    assert shop.table.checkpoints()["drops"].count(".parquet") == 4
    assert shop.ingest() == []


def test_the_checkpoint_names_few_side_files_however_many_commits(shop, monkeypatch):
    monkeypatch.setattr("lakewright.sources.files.checkpoint._MOST_INLINE_BYTES", 0)
    shop.configure(drops={"max_batch_files": 1})
    for number in range(15):
        shop.put(f"changes/{number}.parquet", {"id": [number], "seq": [1]})
    assert len(shop.ingest()) == 15
    checkpoint = shop.table.checkpoints()["drops"]
    assert len(json.loads(checkpoint)["segments"]) == 4
    assert "parquet" not in checkpoint
    assert shop.ingest() == []


@pytest.mark.slow
def test_chunks_loaded_at_once_into_no_table_all_land_once(shop):
    for number in range(4):
        shop.put(f"export/{number}.csv", HEADER + f"{number},1,new\n")
    chunks = load_chunks(shop.config)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda chunk: shop.load([chunk]), chunks)) == [[(chunk,)] for chunk in chunks]
    assert shop.column("id") == [0, 1, 2, 3]
    assert shop.load() == []


def test_a_failed_first_load_leaves_no_table(shop):
    shop.put("export/a.csv", HEADER + "1,1,new\n,1,new\n,1,new\n")
    with pytest.raises(DataError, match=r"initial load: export/a.csv: row 2, the key column 'id' is null"):
        shop.load()
    with pytest.raises(TableNotFoundError):
        shop.rows()
    shop.put("export/a.csv", HEADER + "a,1,new\n")
    shop.load()
    assert shop.rows() == [("a", 1, "new")]


def test_a_source_with_a_bad_file_does_not_hold_up_the_next(shop):
    shop.configure(sources={"a": {"files": "a/*"}, "b": {"files": "b/*"}})
    shop.put("a/1.parquet", "not Parquet\n")
    shop.put("b/1.csv", HEADER + "1,1,new\n")
    with pytest.raises(DataError, match="source 'a'"):
        shop.ingest()
    assert shop.column("id") == [1]


def test_a_load_that_matches_nothing_is_a_mistake_until_it_has_run(shop):
    with pytest.raises(ConfigError, match=r"no file matches export/\*"):
        shop.load()
    export = shop.put("export/a.csv", HEADER + "1,1,new\n")
    shop.load()
    export.unlink()
    assert shop.load() == []


@pytest.mark.parametrize("change", [{"key": "status"}, {"type": "copy_on_write"}, {"columns": {"seq": "string"}}])
def test_a_project_file_cannot_change_a_table_that_exists(shop, change):
    shop.put("export/a.csv", HEADER + "1,1,new\n")
    shop.load()
    shop.configure(**change)
    with pytest.raises(ContractError):
        shop.ingest()
    assert check_table(shop.config).problems


def test_validation_finds_types_and_bad_rows_and_writes_nothing(shop):
    shop.put("export/a.csv", HEADER + "1,1,new\n")
    shop.put("changes/a.csv", HEADER + "1,soon,paid\n")
    before = set(shop.folder.rglob("*"))
    check = check_table(shop.config)
    assert check.columns == {"id": "int64", "seq": "int64", "status": "string"}
    (problem,) = check.problems
    assert "changes/a.csv: row 1, column 'seq': the value does not fit" in problem
    assert set(shop.folder.rglob("*")) == before


def test_a_wide_pattern_does_not_feed_a_table_its_own_files(shop):
    shop.configure(drops={"files": "**/*.parquet"})
    shop.put("changes/a.parquet", {"id": [1], "seq": [1]})
    assert shop.ingest() == [("changes/a.parquet",)]
    assert shop.ingest() == []


def test_a_wide_pattern_does_not_feed_a_migrated_table_the_old_ones_files(shop):
    shop.configure(drops={"files": "**/*.parquet"})
    shop.put("changes/a.parquet", {"id": [1], "seq": [1]})
    shop.ingest()
    shop.table.migrate(shop.folder / "new")
    shop.configure(drops={"files": "**/*.parquet"}, path="new")
    assert shop.ingest() == []


@pytest.mark.parametrize("rotated", ["a.1.csv", "a_old.csv"])
def test_a_file_that_is_renamed_to_make_way_for_a_new_one_is_not_taken_again(shop, rotated):
    shop.configure(ordering=None, drops={"max_batch_files": 1})
    first = shop.put("changes/a.csv", HEADER + "1,1,old\n")
    os.utime(first, (5, 5))
    shop.ingest()
    first.rename(first.with_name(rotated))
    shop.put("changes/a.csv", HEADER + "1,1,new\n")
    assert shop.ingest() == [("changes/a.csv",)]
    assert shop.ingest() == []
    assert shop.column("status") == ["new"]


def test_a_file_that_was_only_renamed_or_given_to_another_owner_is_no_lag(shop):
    export, first, second = (shop.put(name, HEADER + "1,1,a\n") for name in ("export/a.csv", *CHANGES[:2]))
    shop.load()
    shop.ingest()
    os.utime(export, (5, 5))
    first.rename(first.with_name("done.csv"))
    second.chmod(0o600)
    assert [each.lag for each in source_positions(shop.config)] == [0, 0]
    shop.put(CHANGES[1], HEADER + "1,1,b\n")
    assert [each.lag for each in source_positions(shop.config)] == [0, 1]


def test_a_run_that_is_moved_back_takes_the_files_in_order(shop):
    shop.configure(ordering=None, drops={"max_batch_files": 1})
    for number, name in enumerate(CHANGES):
        shop.put(name, HEADER + f"1,{number},new\n")
    running = ingest_table(TableSink(shop.config))
    next(running), next(running)
    move_source(shop.config, "drops", "earliest")
    assert [batch.files for batch in running] == [(name,) for name in CHANGES]
    assert (shop.ingest(), shop.column("seq")) == ([], [2])


def test_a_file_is_not_taken_again_through_a_link_to_it_or_to_its_folder(shop):
    shop.configure(drops={"files": "changes"})
    file = shop.put("changes/monday/a.csv", HEADER + "1,1,new\n")
    (shop.folder / "changes/latest").symlink_to(file.parent)
    assert shop.ingest() == [("changes/monday/a.csv",)]
    (shop.folder / "changes/latest.csv").symlink_to(file)
    assert shop.ingest() == []


@pytest.mark.parametrize("merge", ["event_time", "partial", "first_wins"])
def test_a_late_load_does_not_revive_a_key_whose_delete_had_no_ordering_value(shop, merge):
    shop.configure(merge=merge, delete_marker="deleted")
    shop.put("export/a.csv", HEADER + "1,5,exported\n2,5,exported\n")
    shop.put("changes/a.csv", "id,deleted\n1,true\n")
    shop.ingest()
    shop.load()
    assert shop.column("id") == [2]
