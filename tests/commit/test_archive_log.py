"""What is peculiar to the archive of version 6."""

import io
import json
import random
from pathlib import Path

import fastavro
import pytest

import lakewright as lw
from lakewright.format.archive import log as archive_log
from lakewright.format.archive.log import Block
from tests.support.faults import Intercepted, once
from tests.support.tables import batch, create_orders, files_in, order, state


def archived_one_by_one(folder, commits):
    table = create_orders(folder, version=6, timeline_commits=1)
    written = []
    for seq in range(commits):
        move = lw.CheckpointMove("topic", str(seq - 1) if seq else None, str(seq))
        written.append(table.upsert(batch(order("a", seq)), checkpoint=move))
        table.maintenance.archive()
    return table, written


def archive_files(table):
    return sorted(Path(table.location, ".hoodie/archived").iterdir())


def as_spark_leaves_it(file):
    """Without the field that only we write."""
    (block,) = archive_log.decode_file(file.read_bytes())
    ours = json.loads(block.schema)
    sparks = ours | {"fields": [field for field in ours["fields"] if not field["name"].startswith("lakewright")]}
    entries = []
    for encoded in block.entries:
        fastavro.schemaless_writer(sink := io.BytesIO(), sparks, fastavro.schemaless_reader(io.BytesIO(encoded), ours))
        entries.append(sink.getvalue())
    file.write_bytes(archive_log.encode_file([Block(json.dumps(sparks), entries)]))


def outside_commit(table, operation):
    time = str(int(table.history()[-1].requested) + 1)
    Path(table.location, f".hoodie/{time}.commit").write_text(json.dumps({"operationType": operation}))
    return time


def test_small_files_merge_beneath_a_reader_and_a_plan_never_reads_them(tmp_path):
    table, written = archived_one_by_one(tmp_path, 10)
    assert len(archive_files(table)) == 9
    written.append(table.upsert(batch(order("a", 10))))
    reports = []
    merge = once(lambda _, path: ".archive." in path, lambda: reports.append(table.maintenance.archive()))

    assert lw.Table.open(Intercepted(table.location, merge)).history(archived=True) == written

    assert [report.history_files_merged for report in reports] == [10]
    assert [file.name for file in archive_files(table)] == [".commits_.archive.10_1-0-1"]
    table.upsert(batch(order("a", 10)))
    touched = []
    watched = lw.Table.open(Intercepted(table.location, lambda _, path: touched.append(path)))
    watched.upsert(batch(order("a", 11)))
    assert state(watched) == [("a", 11)]
    assert not [path for path in touched if "archived" in path]


def test_archival_reads_only_the_newest_files_and_merges_none_of_sparks(tmp_path):
    table, _ = archived_one_by_one(tmp_path, 10)
    for file in (files := archive_files(table)):
        as_spark_leaves_it(file)
    table.upsert(batch(order("a", 10)))
    read = set()
    watched = Intercepted(table.location, lambda method, path: method == "get" and read.add(Path(path).name))

    assert lw.Table.open(watched).maintenance.archive().archived == 1

    assert [file.name in read for file in files] == [False] * 7 + [True] * 2
    assert len(archive_files(table)) == 10


@pytest.mark.parametrize("archived_by", ["us", "spark"])
def test_a_restore_reaches_into_the_archive_and_takes_later_commits_out_of_it(tmp_path, archived_by):
    table, written = archived_one_by_one(tmp_path, 1)
    written += [table.upsert(batch(order("a", seq))) for seq in range(1, 4)]
    table.maintenance.archive()
    if archived_by == "spark":
        as_spark_leaves_it(*archive_files(table))

    table.maintenance.restore(written[1].requested)

    assert (state(table), table.checkpoints()) == ([("a", 1)], {"topic": "0"})
    later = [table.upsert(batch(order("b", seq))) for seq in range(2)]
    table.maintenance.archive()
    commits = [each for each in lw.Table.open(table.location).history(archived=True) if each.action != "restore"]
    assert (commits, state(table)) == ([*written[:2], *later], [("a", 1), ("b", 1)])


def test_a_savepoint_brings_back_the_very_files_that_were_archived(tmp_path):
    table = create_orders(tmp_path, version=6)
    first, _ = (table.upsert(batch(order("a", seq))) for seq in range(2))
    table.maintenance.compact()
    table.maintenance.cluster()
    table.delete_partitions(["region=eu"])
    table.upsert(batch(order("b", 1, region="us")))
    before = files_in(table)
    assert table.maintenance.archive(1).archived == 3

    table.maintenance.savepoint(first.requested)

    assert before.items() <= files_in(table).items()


def test_an_outside_writers_last_commit_stays_active_behind_its_services(tmp_path):
    table, _ = archived_one_by_one(tmp_path, 2)
    ingested = outside_commit(table, "UPSERT")
    for _ in range(3):
        outside_commit(table, "COMPACT")

    report = table.maintenance.archive()

    assert (table.history()[0].requested, ingested in report.held_by) == (ingested, True)


def test_a_file_that_spark_has_only_begun_is_passed_over_but_one_of_ours_that_is_cut_is_damaged(tmp_path):
    table, written = archived_one_by_one(tmp_path, 3)
    first, second = archive_files(table)
    as_spark_leaves_it(second)
    second.with_name(".commits_.archive.3_1-0-1").write_bytes(second.read_bytes()[:-40])
    assert table.history(archived=True) == written

    first.write_bytes(first.read_bytes()[:-40])
    with pytest.raises(lw.CorruptTableError, match=r"archive\.1_1-0-1 is damaged"):
        table.history(archived=True)


def test_any_damage_to_a_file_gives_entries_or_a_value_error():
    instant = lw.Instant("20260301000000000", "commit", "completed", "20260301000000000")
    content = archive_log.encode_file([archive_log.new_block([(instant, b'{"operationType": "UPSERT"}')])])
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        damaged = bytearray(content)
        damaged[rng.choice([rng.randrange(len(content)), rng.randrange(-200, 40)])] = rng.randrange(256)
        try:
            outcomes.add(len([entry for block in archive_log.decode_file(bytes(damaged)) for entry in block.decoded()]))
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {1, "refused"}
