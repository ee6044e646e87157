"""What a write offers to the layers above it, and what it must not know of them."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import lakewright as lw
from lakewright import write
from lakewright.index.index import Index
from lakewright.interop.sharing import open_committer
from lakewright.write.prepare import Prepared
from lakewright.write.writer import Writer
from tests.support.faults import Intercepted, is_data_file, once
from tests.support.tables import ORDERS, batch, create_orders, files_in, order, state


def test_the_prepare_step_runs_again_on_the_snapshot_of_each_attempt(tmp_path):
    table, seen = create_orders(tmp_path, "copy_on_write"), []
    overtaken = lw.Table.open(
        Intercepted(table.location, once(is_data_file, lambda: table.upsert(batch(order("a", 1)))))
    )

    def count_commits(snapshot, chunks, spill):
        seen.append(len(snapshot.timeline.commits))
        return Prepared()

    writer = Writer(open_committer(overtaken.context))
    with writer.stage("upsert", ORDERS) as staged:
        staged.append([batch(order("a", 2))])
        writer.commit(replace(staged.request(), prepare=count_commits))
    assert (seen, state(table)) == ([0, 1], [("a", 2)])


def test_an_open_write_commits_its_parts_together_or_not_at_all(tmp_path):
    table = create_orders(tmp_path)
    before = files_in(table)
    with table.open_write("upsert", ORDERS) as abandoned:
        abandoned.append([batch(order("a", 1))])
    assert files_in(table) == before

    with table.open_write("upsert", ORDERS) as open_write:
        open_write.append([batch(order("a", 1, "first"), order("b", 1))])
        open_write.append([batch(order("a", 1, "second"))])
        open_write.commit([lw.CheckpointMove("feed", None, "3")])
    assert state(table, ["id", "status"]) == [("a", "second"), ("b", "open")]
    assert (table.checkpoints(), len(table.history())) == ({"feed": "3"}, 1)


@pytest.mark.parametrize("checkpoint", [None, lw.CheckpointMove("feed", None, "1")])
@pytest.mark.parametrize(("tombstone_all_deletes", "after_load"), [(True, []), (False, [("a", 1)])])
def test_a_checkpoint_has_no_say_in_which_deletes_leave_tombstones(
    tmp_path, checkpoint, tombstone_all_deletes, after_load
):
    table = create_orders(tmp_path, merge="commit_time")
    table.upsert(batch(order("a", 2, deleted=True)), checkpoint=checkpoint, tombstone_all_deletes=tombstone_all_deletes)
    table.bulk_insert(batch(order("a", 1)), arrived_after="")
    assert state(table) == after_load


def test_the_package_names_no_transport_and_no_database():
    words = re.compile(r"(?i)kafka|topic|debezium|streamer|database|postgres|mysql|binlog|\blsn\b|truncat")
    files = list(Path(write.__file__).parent.glob("*.py"))
    assert len(files) > 10
    assert {file.name: found for file in files if (found := words.findall(file.read_text()))} == {}


def test_a_large_write_reads_the_index_in_one_pass_so_that_its_threads_do_not_multiply(tmp_path, monkeypatch):
    def entries(index, keys=None, entries=Index.entries):
        passes.append(len(index.slices))
        return entries(index, keys)

    table, passes = create_orders(tmp_path), []
    table.upsert(batch(*(order(f"k{n}", 1, region=f"r{n}") for n in range(8))))
    monkeypatch.setattr(Index, "entries", entries)
    rows = batch(*(order(f"k{n}", 2, region=f"r{n % 8}") for n in range(1000)))
    summary = lw.Table.open(table.location, memory_budget=8_000).upsert(rows).summary
    assert (summary.rows_updated, summary.rows_inserted, passes) == (8, 992, [8])
