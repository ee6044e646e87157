"""A file is taken once it is finished, is known by its content, and keeps its place in the order."""

import gzip
import json
import os
import random
import shutil
from hashlib import sha256

import pytest

from lakewright import CheckpointMove
from lakewright.errors import ConfigError, DataError
from lakewright.ingest.positions import move_source, source_positions
from lakewright.ingest.quarantine.replay import quarantined_rows
from lakewright.ingest.validation import check_table
from lakewright.sources.files import source, writers
from tests.sources.conftest import topic  # noqa: F401

FIRST = "id,status,deleted\n1,new,false\n3,new,false\n5,tpyo,false\n"
SECOND = "id,status,deleted\n1,paid,false\n3,,true\n"
SUMS = {"ordering": None, "merge": "partial", "strategies": {"n": "increment"}, "initial_load": None}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(source, "SETTLE_SECONDS", 0)


def unordered(shop, drops=None, **table):
    shop.configure(ordering=None, delete_marker="deleted", drops={"files": "changes", **(drops or {})}, **table)


def statuses(shop):
    return dict(zip(shop.column("id"), shop.column("status"), strict=True))


def two_files(shop, drops=None, **table):
    unordered(shop, drops, **table)
    first = shop.put("changes/1.csv", FIRST)
    os.utime(first, ns=(10**18 + 5, 10**18 + 5))
    shop.put("changes/2.csv", SECOND)
    shop.ingest()
    return first


@pytest.mark.parametrize("has_leases", [True, False])
def test_the_line_that_a_writer_has_not_finished_waits(shop, monkeypatch, has_leases):
    if not has_leases:
        monkeypatch.setattr(writers, "_is_lease_refused", lambda path: None)
    shop.configure(delete_marker="deleted")
    shop.put("changes/1.csv", "seq,deleted,id\n1,false,12\n1,false,1234\n")
    shop.ingest()
    with (shop.folder / "changes/2.csv").open("wb", buffering=0) as writer:
        writer.write(b"seq,deleted,id\n2,false,7\n2,true,12")
        shop.ingest()
        assert (shop.column("id"), shop.ingest()) == ([7, 12, 1234], [])
        assert source_positions(shop.config)[1].lag == 1
        writer.write(b"34")
        assert shop.ingest() == []
    assert shop.ingest() == [("changes/2.csv",)]
    assert (shop.column("id"), shop.ingest()) == ([7, 12], [])


@pytest.mark.parametrize(
    ("name", "content", "cut"),
    [
        ("1.csv", b'id,status\n1,"two\nlines"\n2,b\n', 20),
        ("1.csv", b"id,status\n1,a\n2,b\n", 4),
        ("1.jsonl", b'{"id": 1, "status": "a"}\n{"id": 2, "status": "b"}\n', 30),
        ("1.json", b'[\n{"id": 1, "status": "a"},\n{"id": 2, "status": "b"}]\n', 28),
        ("1.csv.gz", gzip.compress(b"id,status\n1,a\n2,b\n"), 20),
    ],
)
def test_a_file_that_is_being_written_holds_up_no_other_and_keeps_its_place(shop, name, content, cut):
    shop.configure(ordering=None)
    shop.put("changes/2.csv", "id,status\n2,later\n")
    with (shop.folder / "changes" / name).open("wb", buffering=0) as writer:
        writer.write(content[:cut])
        shop.ingest()
        assert statuses(shop)[2] == "later"
        writer.write(content[cut:])
    shop.ingest()
    assert (shop.column("id"), statuses(shop)[2], shop.quarantined(), shop.ingest()) == ([1, 2], "later", [], [])


def test_a_key_that_turns_out_to_have_been_cut_stops_the_source(shop):
    shop.put("changes/1.csv", "seq,id\n1,12")
    shop.ingest()
    shop.put("changes/1.csv", "seq,id\n1,1234\n")
    with pytest.raises(DataError, match="row 1 was taken before its key was whole"):
        shop.ingest()


def test_a_partition_that_turns_out_to_have_been_cut_stops_the_source_if_it_is_part_of_the_key(shop):
    shop.configure(partition_by="zone", key_scope="partition")
    shop.put("changes/1.csv", "id,seq,zone\n1,1,nor")
    shop.ingest()
    shop.put("changes/1.csv", "id,seq,zone\n1,1,north\n")
    with pytest.raises(DataError, match="row 1 was taken before its key was whole"):
        shop.ingest()


def gzipped(path, name="1.csv.gz", keep=False):
    path.with_name(name).write_bytes(gzip.compress(path.read_bytes()))
    keep or path.unlink()


def copied(path, name, copy=shutil.copy):
    (path.parent / name).parent.mkdir(exist_ok=True)
    copy(path, path.parent / name)


SAME_FILE = {
    "gzipped": gzipped,
    "gzipped and kept": lambda path: gzipped(path, keep=True),
    "gzipped and renamed": lambda path: gzipped(path, "old.csv.gz"),
    "renamed": lambda path: path.rename(path.with_name("9.csv")),
    "moved": lambda path: (copied(path, "done/1.csv"), path.unlink()),
    "copied": lambda path: copied(path, "1 (copy).csv"),
    "copied to a folder": lambda path: copied(path, "backup/1.csv"),
    "copied to any name": lambda path: copied(path, "saved.csv"),
    "copied with its time": lambda path: copied(path, "9.csv", shutil.copy2),
    "touched": lambda path: path.touch(),
}


@pytest.mark.parametrize("change", SAME_FILE)
def test_a_file_is_known_by_its_content(shop, change):
    SAME_FILE[change](two_files(shop))
    assert shop.ingest() == []
    shop.put("changes/z3.csv", "id,status\n7,new\n")
    assert (shop.ingest(), shop.ingest()) == ([("changes/z3.csv",)], [])
    assert statuses(shop) == {1: "paid", 5: "tpyo", 7: "new"}


def test_a_file_that_is_unpacked_or_arrives_with_its_copy_counts_once(shop):
    shop.configure(**SUMS)
    packed = shop.put("changes/1.csv.gz", gzip.compress(b"id,n\n1,5\n"))
    for name in ("2.csv", "2 - Copy.csv"):
        shop.put(f"changes/{name}", "id,n\n1,20\n")
    shop.put("changes/2.csv.gz", gzip.compress(b"id,n\n1,20\n"))
    shop.ingest()
    packed.unlink()
    shop.put("changes/1.csv", "id,n\n1,5\n")
    assert (shop.ingest(), shop.column("n")) == ([], [25])


@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize("pattern", ["{}.csv", "day={}/part.csv"])
def test_the_next_file_of_a_series_is_new_whatever_it_holds(shop, pattern, is_cleared):
    unordered(shop)
    for number, status in enumerate(["on", "off", "on"]):
        path = shop.put(f"changes/{pattern.format(number)}", f"id,status\n1,{status}\n")
        os.utime(path, (number, number))
        shop.ingest()
        is_cleared and path.unlink()
    assert statuses(shop) == {1: "on"}


@pytest.mark.parametrize(
    "names",
    ["mon tue wed", "30-01-2026 31-01-2026 01-02-2026", "30Jan2026 31Jan2026 01Feb2026", "f3a9c1 b7e2d4 a1b2c3"],
)
def test_the_same_rows_on_another_day_are_new(shop, names):
    unordered(shop)
    for name, status in zip(names.split(), ["on", "off", "on"], strict=True):
        shop.put(f"changes/{name}.csv", f"id,status\n1,{status}\n")
        shop.ingest()
    assert statuses(shop) == {1: "on"}


def test_equal_content_under_a_name_that_tells_nothing_stops_until_it_is_settled(shop):
    shop.configure(**SUMS)
    os.utime(shop.put("changes/north.csv", "id,n\n1,5\n"), (5, 5))
    shop.ingest()
    shop.put("changes/south.csv", "id,n\n1,5\n")
    with pytest.raises(DataError, match=r"has the content of changes/north.csv.*--to 'again:changes/south.csv'"):
        shop.ingest()
    move_source(shop.config, "drops", "again:changes/south.csv")
    assert (shop.ingest(), shop.ingest(), shop.column("n")) == ([("changes/south.csv",)], [], [10])


def test_a_log_that_grew_before_it_was_rotated_gives_only_its_new_rows(shop):
    shop.configure(**SUMS)
    shop.put("changes/log.csv", "id,n\n1,1\n")
    shop.ingest()
    shop.put("changes/log.1.csv.gz", gzip.compress(b"id,n\n1,1\n1,20\n"))
    shop.put("changes/log.csv", "id,n\n1,300\n")
    shop.ingest()
    assert (shop.column("n"), shop.ingest()) == ([321], [])


@pytest.mark.parametrize("kind", ["copy_on_write", "merge_on_read"])
@pytest.mark.parametrize("files_a_batch", [1, None])
def test_a_mended_file_keeps_its_place(shop, kind, files_a_batch):
    two_files(shop, {"max_batch_files": files_a_batch}, type=kind)
    shop.put("changes/1.csv", FIRST.replace("tpyo", "typo"))
    shop.ingest()
    assert (statuses(shop), shop.ingest()) == ({1: "paid", 5: "typo"}, [])


@pytest.mark.slow
def test_mended_files_keep_their_places_among_themselves_and_other_writes(shop):
    first = two_files(shop, {"max_batch_files": 1})
    shop.table.upsert(shop.table.scan().to_arrow().sort_by("id")[1:].set_column(1, "status", [["by hand"]]))
    shop.put("changes/2.csv", SECOND.replace("paid", "sent"))
    shop.ingest()
    shop.table.maintenance.compact()
    shop.put("changes/1.csv", FIRST.replace("tpyo", "typo") + "6,new,false\n")
    gzipped(first)
    shop.ingest()
    assert statuses(shop) == {1: "sent", 5: "by hand", 6: "new"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_after_any_mending_the_table_is_what_its_files_give_in_order(shop, seed):
    chance, files = random.Random(seed), {}
    unordered(shop, {"max_batch_files": chance.choice([1, 2, None])}, type=("copy_on_write", "merge_on_read")[seed % 2])
    for step in range(10):
        for number in {chance.randrange(len(files) + 2) for _ in range(3)}:
            number = min(number, len(files))
            keys = list(files.get(number, chance.sample(range(6), 3)))
            files[number] = {key: chance.choice([f"step {step}", f"at {step}", None]) for key in keys}
            lines = "".join(f"{key},{status or ''},{not status}\n" for key, status in files[number].items())
            path = shop.put(f"changes/{number}.csv", f"id,status,deleted\n9,file {number},false\n{lines}")
            path.with_suffix(".csv.gz").unlink(missing_ok=True)
            if chance.random() < 0.3:
                gzipped(path, f"{number}.csv.gz")
        shop.ingest()
        if chance.random() < 0.3:
            shop.table.maintenance.compact()
        latest = {key: status for rows in files.values() for key, status in rows.items()}
        assert statuses(shop) == {key: status for key, status in latest.items() if status} | {9: f"file {max(files)}"}


def test_a_mended_file_whose_follower_is_gone_stops_until_it_is_settled(shop):
    two_files(shop)
    (shop.folder / "changes/2.csv").unlink()
    shop.put("changes/1.csv", FIRST.replace("tpyo", "typo"))
    with pytest.raises(DataError, match=r"cannot keep its place in the order, as changes/2.csv"):
        shop.ingest()
    move_source(shop.config, "drops", "again:changes/1.csv")
    shop.ingest()
    assert statuses(shop) == {1: "new", 3: "new", 5: "typo"}


def test_an_export_that_is_written_anew_under_the_same_names_goes_on(shop):
    unordered(shop)
    for day in (1, 2):
        shop.put("changes/a.csv", f"id,status\n1,same\n2,day {day}\n")
        shop.put("changes/b.csv", "id,status\n" + "".join(f"{key},day {day}\n" for key in (3, 4, 5)))
        shop.ingest()
    assert statuses(shop) == {1: "same"} | dict.fromkeys(range(2, 6), "day 2")


def test_other_rows_under_an_old_name_are_a_new_file(shop):
    two_files(shop)
    shop.put("changes/1.csv", "id,status,deleted\n1,sent,false\n")
    shop.ingest()
    assert statuses(shop)[1] == "sent"


def in_turn(shop, names, others=""):
    """Give the first name, the second and then the first again a later status of key 1."""
    unordered(shop)
    for turn, name in enumerate([*names, names[0]]):
        rows = {"id": [1], "status": [f"turn {turn}"]}
        shop.put(f"changes/{name}", rows if name.endswith("parquet") else f"id,status\n1,turn {turn}\n{others}")
        shop.ingest()


@pytest.mark.parametrize(
    ("names", "others"),
    [
        (["a.csv", "b.csv"], ""),
        (["am.csv", "pm.csv"], "2,same\n3,same\n"),
        (["a.parquet", "b.parquet"], ""),
    ],
)
def test_a_name_that_is_used_again_wins_ties(shop, names, others):
    in_turn(shop, names, others)
    assert statuses(shop)[1] == "turn 2"


def test_a_name_may_come_back_with_most_of_its_rows_after_the_files_were_moved_away(shop):
    unordered(shop)
    paths = [shop.put("changes/eu.csv", "id,status\n1,a\n2,a\n"), shop.put("changes/us.csv", "id,status\n1,b\n")]
    shop.ingest()
    for path in paths:
        path.unlink()
    shop.put("changes/eu.csv", "id,status\n1,c\n2,a\n")
    shop.ingest()
    assert statuses(shop) == {1: "c", 2: "a"}


def test_a_file_called_latest_wins_over_a_correction_that_came_before(shop):
    unordered(shop)
    for name, rows in [("latest", "1,a\n2,same"), ("fix", "1,b"), ("latest", "1,c\n2,same")]:
        shop.put(f"changes/{name}.csv", f"id,status\n{rows}\n")
        shop.ingest()
    assert statuses(shop)[1] == "c"


def test_a_file_that_may_be_mended_or_new_stops_until_it_is_settled(shop):
    with pytest.raises(DataError, match=r"slot0.csv: .*may have been mended or hold new rows.*again:changes/slot0.csv"):
        in_turn(shop, ["slot0.csv", "slot1.csv"])
    move_source(shop.config, "drops", "again:changes/slot0.csv")
    shop.ingest()
    assert statuses(shop) == {1: "turn 2"}


def test_a_ring_of_numbered_exports_stops_until_it_is_settled(shop):
    with pytest.raises(DataError, match=r"0.csv: .*may have been mended or hold new rows"):
        in_turn(shop, ["0.csv", "1.csv"], "2,same\n3,same\n")
    move_source(shop.config, "drops", "again:changes/0.csv")
    shop.ingest()
    assert statuses(shop)[1] == "turn 2"


def test_a_months_file_whose_rows_have_all_changed_stops_until_it_is_settled(shop):
    unordered(shop)
    for name, status in [("jan", "nwe"), ("feb", "paid"), ("jan", "new")]:
        shop.ingest()
        path = shop.put(f"changes/{name}.csv", f"id,status\n1,{status}\n2,{status}\n3,{status}\n")
    with pytest.raises(DataError, match=r"jan.csv: .*may have been mended or hold new rows"):
        shop.ingest()
    path.unlink()
    assert (shop.ingest(), set(shop.column("status"))) == ([], {"paid"})


def test_a_mended_parquet_file_keeps_its_place(shop):
    shop.configure(ordering=None)
    for name, texts in [("a", ["new", "tpyo"]), ("b", ["paid"]), ("a", ["new", "typo"])]:
        shop.put(f"changes/{name}.parquet", {"id": [1, 2][: len(texts)], "status": texts})
        shop.ingest()
    assert statuses(shop) == {1: "paid", 2: "typo"}


@pytest.mark.parametrize("is_new", [True, False])
def test_a_changed_file_stops_a_table_that_counts_until_it_is_settled(shop, is_new):
    shop.configure(**SUMS)
    shop.put("changes/counts.csv", "id,n\n1,5\n")
    shop.ingest()
    path = shop.put("changes/counts.csv", "id,n\n1,6\n")
    with pytest.raises(DataError, match=r"only the differences.*--source drops --to 'again:changes/counts.csv'"):
        shop.ingest()
    if is_new:
        move_source(shop.config, "drops", "again:changes/counts.csv")
    else:
        path.unlink()
        shop.put("changes/difference.csv", "id,n\n1,1\n")
    shop.ingest()
    assert shop.column("n") == [11 if is_new else 6]


@pytest.mark.parametrize(
    ("first", "second", "keys"), [("2026-01-01", "2026-01-02", "321"), ("1", "2", "123"), ("jan", "feb", "123")]
)
def test_a_file_keeps_its_place_though_every_row_is_mended(shop, first, second, keys):
    unordered(shop)
    mended = "\n".join(f"{key},new" for key in keys)
    for name, rows in [(first, "1,nwe\n2,nwe\n3,nwe"), (second, "1,paid"), (first, mended)]:
        shop.put(f"changes/{name}.csv", f"id,status\n{rows}\n")
        shop.ingest()
    assert statuses(shop) == {1: "paid", 2: "new", 3: "new"}


@pytest.mark.parametrize("name", ["a.csv", "renamed.csv"])
def test_a_line_that_is_mended_in_its_file_leaves_the_quarantine(shop, name):
    rows = "id,seq,n\n1,1,1\n2,{},2\n3,1,3\n4,1\n5,1,5\n"
    shop.put("changes/a.csv", rows.format(""))
    shop.put("changes/b.csv", "id,seq,n\n6,1,6\n7,,7\n")
    shop.ingest()
    (shop.folder / "changes/a.csv").rename(shop.folder / "changes" / name)
    shop.put("changes/c.csv", "id,seq,n\n8,1,8\n")
    shop.ingest()
    shop.put(f"changes/{name}", rows.format(1))
    shop.ingest()
    assert shop.column("id") == [1, 2, 3, 5, 6, 8]
    assert sorted(raw for _, raw in shop.quarantined()) == [b"4,1", b"7,,7"]


def test_a_bad_line_stays_in_the_quarantine_when_its_file_is_replaced(shop):
    shop.put("changes/latest.csv", "id,seq\n1,1\n2,\n")
    shop.ingest()
    shop.put("changes/latest.csv", "id,seq\n3,1\n")
    shop.ingest()
    assert (shop.column("id"), shop.quarantined()) == ([1, 3], [("changes/latest.csv: row 2", b"2,")])


def test_a_renamed_source_takes_nothing_twice_and_keeps_its_quarantine(shop):
    shop.put("changes/0.csv", "id,n\n1,0\n2,0\n,1\n")
    for number, name in enumerate(["a", "b", "a", "c"], 1):
        shop.configure(**SUMS, sources={name: {"files": "changes/*"}})
        shop.put(f"changes/{number}.csv", f"id,n\n1,{10**number}\n")
        shop.ingest()
    assert (shop.column("n"), [row.source for row in quarantined_rows(shop.config)]) == ([11110, 0], ["c"])
    move_source(shop.config, "c", "changes/4.csv")
    assert shop.ingest() == [("changes/4.csv",)]


@pytest.mark.parametrize(
    "patterns",
    [{"eu": "changes"}, {"a": "changes/eu*", "b": "changes/us*"}, {"eu": "changes/us*", "us": "changes/eu*"}],
)
def test_files_that_pass_to_another_source_are_not_taken_twice(shop, patterns):
    shop.configure(**SUMS, sources={name: {"files": f"changes/{name}*"} for name in ("eu", "us")})
    for number in (1, 2):
        shop.put(f"changes/eu-{number}.csv", "id,n\n1,1\n")
        shop.put(f"changes/us-{number}.csv", "id,n\n1,10\n")
        shop.ingest()
        shop.configure(**SUMS, sources={name: {"files": pattern} for name, pattern in patterns.items()})
    assert (shop.column("n"), shop.ingest()) == ([22], [])


def test_a_folder_that_is_copied_elsewhere_is_not_taken_twice(shop):
    shop.configure(**SUMS)
    shop.put("changes/1.csv", "id,n\n1,5\n")
    shop.ingest()
    shutil.copytree(shop.folder / "changes", shop.folder / "incoming", copy_function=shutil.copy)
    shop.configure(**SUMS, sources={"new": {"files": "incoming/*.csv"}})
    assert (shop.ingest(), shop.column("n")) == ([], [5])


def test_a_checkpoint_that_hashed_a_files_packed_bytes_goes_on(shop):
    """Release 0.1.0 wrote such entries."""
    shop.configure(**SUMS)
    paths = [shop.put(f"changes/{n}.csv.gz", gzip.compress(b"id,n\n1,%d\n" % n)) for n in (1, 20, 300)]
    shop.ingest()
    files = {
        f"changes/{p.name}": [p.stat().st_size, p.stat().st_mtime_ns, 0, sha256(p.read_bytes()).hexdigest()]
        for p in paths
    }
    text, segment = json.dumps({"version": 1, "segments": ["files-1.json"]}), json.dumps({"files": files}).encode()
    move = CheckpointMove("drops", shop.table.checkpoints()["drops"], text, {"files-1.json": segment})
    shop.table.upsert(shop.table.schema.empty_table(), checkpoint=move)

    paths[0].rename(paths[0].with_name("done.csv.gz"))
    paths[1].write_bytes(paths[1].read_bytes() + gzip.compress(b"1,4000\n"))
    shop.configure(**SUMS, sources={"renamed": {"files": "changes/*"}})
    assert (shop.ingest(), shop.ingest(), shop.column("n")) == ([("changes/20.csv.gz",)], [], [4321])


def test_a_renamed_kafka_source_takes_nothing_twice(shop, topic):  # noqa: F811
    for number, name in enumerate(["a", "b", "a"]):
        shop.configure(**SUMS, sources={name: {"kafka": {"bootstrap_servers": topic.address, "topic": topic.name}}})
        topic.send(json.dumps({"id": 1, "n": 10**number}).encode(), 0)
        shop.ingest()
    assert shop.column("n") == [111]


def test_many_files_under_new_stamps_are_recorded_so_that_they_are_read_once(shop):
    paths = [shop.put(f"changes/{number}.csv", f"id,seq\n{number},1\n") for number in range(50)]
    shop.ingest()
    for path in paths:
        os.utime(path, (5, 5))
    assert (shop.ingest(), shop.ingest(), source_positions(shop.config)[1].lag) == ([()], [], 0)


def test_what_editors_and_downloads_leave_behind_is_passed_over(shop):
    shop.configure(drops={"files": "changes"})
    junk = ["0.csv~", "a.crdownload", "Thumbs.db", "~$a.csv", "desktop.ini", "a.csv.bak", "#a.csv#", "__MACOSX/a.csv"]
    for name in (*junk, "a.csv.filepart", "a.csv.md5", "a.csv:Zone.Identifier", "A.TMP", "1.csv"):
        shop.put(f"changes/{name}", "id,seq\n1,1\n")
    assert shop.ingest() == [("changes/1.csv",)]


@pytest.mark.parametrize("pattern", ["chnages/*.csv", "chnages", "chnages/latest.csv", ["changes", "chnages/**"]])
def test_a_folder_that_is_not_there_stops_the_source_and_an_empty_one_does_not(shop, pattern):
    shop.configure(initial_load=None, drops={"files": pattern})
    with pytest.raises(ConfigError, match=r"source 'drops': the folder .*chnages of `files: .*` is not there"):
        shop.ingest()
    assert "is not there" in check_table(shop.config).problems[0]
    (shop.folder / "chnages").mkdir()
    assert shop.ingest() == []


@pytest.mark.parametrize("pattern", ["*.cvs", "*.CSV", "*.csv.gz", "ordres*.csv", "ordres.csv"])
def test_a_pattern_that_nearly_matches_stops_the_source_and_that_of_another_table_does_not(shop, pattern):
    shop.put("changes/orders.csv", "id,seq\n1,1\n")
    shop.configure(drops={"files": f"changes/{pattern}"})
    with pytest.raises(ConfigError, match=r"matches no file, but nearly matches orders\.csv"):
        shop.ingest()
    shop.configure(drops={"files": ["changes/returns*.csv", "changes/*.json"]})
    assert shop.ingest() == []


@pytest.mark.parametrize(("pattern", "name"), [("*/*.csv", "1.csv"), ("*.csv", "2026/03/1.csv"), ("*", "eu/1.csv")])
def test_a_pattern_that_finds_its_files_only_at_another_depth_stops_the_source(shop, pattern, name):
    shop.configure(drops={"files": f"changes/{pattern}"})
    shop.put("changes/done/2025/0.csv", "id,seq\n0,1\n")
    assert shop.ingest() == []
    shop.put(f"changes/{name}", "id,seq\n1,1\n")
    with pytest.raises(ConfigError, match=f"changes/{name} is at another depth") as refusal:
        shop.ingest()
    shop.configure(drops={"files": str(refusal.value).partition("Correct `files`: ")[2].split()[0]})
    shop.ingest()
    assert shop.column("id") == [0, 1]


def test_a_folder_that_has_gone_stops_the_source(shop):
    shop.put("changes/1.csv", "id,seq\n1,1\n")
    shop.ingest()
    shutil.rmtree(shop.folder / "changes")
    with pytest.raises(ConfigError, match="is not there"):
        shop.ingest()
    assert "is not there" in source_positions(shop.config)[1].problem


@pytest.fixture
def bucket(s3, s3_server):
    name, folder = s3.removeprefix("s3://").split("/")

    def put(key, content):
        where = {"Bucket": name, "Key": f"{folder}/{key}"}
        s3_server.client.put_object(**where, Body=content) if content is not None else s3_server.client.delete_object(
            **where
        )

    return put


@pytest.mark.s3
def test_an_object_that_is_renamed_or_uploaded_again_is_known_without_being_fetched(shop, s3, bucket, monkeypatch):
    shop.configure(**SUMS, drops={"files": s3})
    for name in ("1.csv", "2.csv"):
        bucket(name, b"id,n\n1,5\n")
        shop.ingest()
    for name, content in {"1.csv": None, "done/1.csv": b"id,n\n1,5\n", "2.csv": b"id,n\n1,5\n"}.items():
        bucket(name, content)
    with monkeypatch.context() as patched:
        patched.delattr("lakewright.sources.files.s3.S3File._blocks")
        assert shop.ingest() == []
    bucket("2.csv.gz", gzip.compress(b"id,n\n1,5\n"))
    assert (shop.ingest(), shop.column("n")) == ([], [10])


@pytest.mark.s3
def test_a_prefix_that_has_never_held_a_file_stops_the_source_and_an_emptied_one_does_not(shop, s3, bucket):
    bucket("changes/1.csv", b"id,seq\n1,1\n")
    shop.configure(drops={"files": f"{s3}/changes/*.csv"})
    shop.ingest()
    bucket("changes/1.csv", None)
    assert shop.ingest() == []
    shop.configure(drops={"files": f"{s3}/chnages/*.csv"})
    with pytest.raises(ConfigError, match=r"chnages/ of `files: .*` holds nothing"):
        shop.ingest()
    bucket("chnages/.keep", b"")
    assert shop.ingest() == []
