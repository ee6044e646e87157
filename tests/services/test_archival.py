import json
import shutil
from pathlib import Path

import pytest

import lakewright as lw
from lakewright.format.dialects import DIALECTS
from tests.support.faults import Intercepted, is_data_file, once, run_and_kill_before_commit
from tests.support.tables import TABLE_TYPES, batch, create_orders, files_in, order, state

both_archives = pytest.mark.parametrize("version", [6, 9])


def busy(table, commits, start=1, id="z", region="us"):
    return [table.upsert(batch(order(id, seq, region=region))) for seq in range(start, start + commits)]


@pytest.mark.parametrize("type", TABLE_TYPES)
@both_archives
def test_archived_commits_still_read_travel_and_list_their_changes(tmp_path, type, version):
    table = create_orders(tmp_path, type, version=version)
    table.upsert(batch(order("gone", 5, deleted=True)))
    commits = busy(table, 6)
    history, files = table.history(), files_in(table)
    assert table.maintenance.archive(2, dry_run=True).archived == 5
    assert files_in(table) == files

    report = table.maintenance.archive(2)

    table = lw.Table.open(table.location)
    assert (report.archived, report.active, table.history()) == (5, 2, history[-2:])
    assert table.history(archived=True) == history
    assert state(table, as_of=commits[1].requested) == [("z", 2)]
    assert table.changes(since=commits[0].completed, cdc=True).count() == 5
    table.upsert(batch(order("gone", 4)))
    assert state(table) == [("z", 6)]


@pytest.mark.parametrize("type", TABLE_TYPES)
@both_archives
def test_archival_waits_until_the_files_that_a_clustering_replaced_are_cleaned(tmp_path, type, version):
    table = create_orders(tmp_path, type, small_file_limit=0, timeline_commits=2, version=version)
    for ids in ("12", "34"):
        table.upsert(batch(*(order(id, 1) for id in ids)))
    clustering = table.maintenance.cluster().instant
    busy(table, 5)
    rows = [*((id, 1) for id in "1234"), ("z", 5)]

    assert "wait for a cleaning" in table.maintenance.archive().held_by
    assert (table.history()[0], state(table)) == (clustering, rows)
    table.maintenance.clean(retain_commits=1)
    assert state(table) == rows
    assert table.maintenance.archive().held_by is None
    assert clustering not in table.history()
    assert state(table) == rows


@both_archives
def test_a_checkpoint_outlives_the_archival_of_its_commit(tmp_path, version):
    table = create_orders(tmp_path, version=version)
    table.upsert(batch(order("a", 1)), checkpoint=lw.CheckpointMove("topic", None, "100"))
    for column in ("id", "seq", "status"):
        table.maintenance.cluster(column)
    table.maintenance.clean(retain_commits=1)
    assert table.maintenance.archive(1).archived == 3
    assert lw.Table.open(table.location).checkpoints() == {"topic": "100"}


@both_archives
def test_a_dead_write_is_named_and_the_timeline_shrinks_after_its_rollback(tmp_path, version):
    table = create_orders(tmp_path, timeline_commits=2, version=version)
    busy(table, 2)
    run_and_kill_before_commit(table, "table.upsert(batch(order('dead', 1)))")
    dead = table.history()[-1].requested
    busy(table, 6, start=3)
    assert dead in table.maintenance.archive().held_by
    assert dead in table.maintenance.health().archival_held_by

    assert [each.need.service for each in table.maintenance.auto()] == ["rollback", "archive"]
    assert (len(table.history()), state(table)) == (3, [("z", 8)])


@both_archives
def test_a_commit_that_a_running_write_must_still_meet_is_not_archived(tmp_path, version):
    table = create_orders(tmp_path, version=version)

    def meanwhile():
        table.upsert(batch(order("a", 2, region="us")))
        busy(table, 3)
        table.maintenance.archive(1)

    lw.Table.open(Intercepted(table.location, once(is_data_file, meanwhile))).upsert(batch(order("a", 1)))
    assert state(table) == [("a", 2), ("z", 3)]


def test_history_files_merge_and_a_plan_never_reads_them(tmp_path):
    table = create_orders(tmp_path, timeline_commits=1)
    busy(table, 1)
    for seq in range(2, 15):
        busy(table, 1, seq)
        table.maintenance.archive()
    folder = Path(table.location, ".hoodie/timeline/history")
    named = json.loads((folder / f"manifest_{(folder / '_version_').read_text()}").read_text())["files"]
    assert sorted(file["fileName"][-9] for file in named) == ["0", "0", "0", "1"]
    assert {file.name for file in folder.glob("*.parquet")} == {file["fileName"] for file in named}
    assert len(table.history(archived=True)) == 14

    touched = []
    assert state(lw.Table.open(Intercepted(table.location, lambda _, path: touched.append(path)))) == [("z", 14)]
    assert not [path for path in touched if "history" in path]


@pytest.mark.parametrize("digest", ["kept", "lost", "damaged"])
@both_archives
def test_a_lost_file_of_an_archived_commit_is_still_an_error(tmp_path, digest, version):
    table = create_orders(tmp_path, version=version)
    busy(table, 2, id="a", region="eu")
    busy(table, 2)
    table.maintenance.archive(1)
    (stored,) = Path(table.location, ".hoodie/lakewright/digests").iterdir()
    {"kept": lambda: None, "lost": stored.unlink, "damaged": lambda: stored.write_bytes(b"?")}[digest]()
    assert state(lw.Table.open(table.location)) == [("a", 2), ("z", 2)]

    next(Path(table.location, "region=eu").glob(".*.log.*")).unlink()
    with pytest.raises(lw.CorruptTableError, match="is gone"):
        state(lw.Table.open(table.location))


@both_archives
def test_a_file_that_comes_late_from_a_failed_write_never_passes_for_an_archived_commits(tmp_path, version):
    table = create_orders(tmp_path, version=version)
    busy(table, 1)
    run_and_kill_before_commit(table, "table.upsert(batch(order('dead', 1)))")
    late = next(Path(table.location, "region=eu").glob("*.parquet"))
    shutil.copy(late, tmp_path / "late")
    table.maintenance.rollback()
    busy(table, 2, start=2)
    table.maintenance.archive(1)
    shutil.copy(tmp_path / "late", late)

    assert state(table) == [("z", 3)]
    assert table.maintenance.clean().orphans == 1
    assert not late.exists()


@both_archives
def test_an_instant_that_a_paused_process_puts_back_hides_no_row(tmp_path, version):
    table = create_orders(tmp_path, small_file_limit=0, version=version)
    for id in "abcd":
        table.upsert(batch(order(id, 1)))
    before = files_in(table)
    table.maintenance.archive(1)
    first = table.history(archived=True)[0]
    for name in (DIALECTS[version].file_name(first.pending("requested")), DIALECTS[version].file_name(first)):
        path = f"{DIALECTS[version].timeline_folder}/{name}"
        Path(table.location, path).write_bytes(before[path])
        assert table.maintenance.clean().rolled_back == ()
        assert state(table) == [(id, 1) for id in "abcd"]
    table.maintenance.archive(1)
    assert (len(table.history()), len(table.history(archived=True))) == (1, 4)


@both_archives
def test_an_archival_that_fails_at_any_step_loses_nothing(tmp_path, version):
    origin = create_orders(tmp_path, small_file_limit=0, version=version)
    for id in "abc":
        origin.upsert(batch(order(id, 1)))
    for step in range(100):
        shutil.copytree(origin.location, folder := tmp_path / str(step))
        changes = iter(range(100))

        def fail(method, path, step=step, changes=changes):
            if method in ("delete", "put_if_absent") and next(changes) == step:
                raise lw.StorageError("refused")

        try:
            lw.Table.open(Intercepted(folder, fail)).maintenance.archive(1)
            break
        except lw.StorageError:
            table = lw.Table.open(folder)
        assert state(table) == state(origin)
        table.maintenance.archive(1)
        assert (len(table.history()), table.history(archived=True)) == (1, origin.history())
    assert step >= 8


def test_an_archival_in_the_midst_of_a_cleaning_leaves_the_table_whole(tmp_path):
    table = create_orders(tmp_path, small_file_limit=0)
    for id in "ab":
        table.upsert(batch(order(id, 1)))
    table.maintenance.cluster()
    busy(table, 3)
    table.maintenance.archive(1)
    run_and_kill_before_commit(table, "table.maintenance.clean(retain_commits=1)")
    assert table.maintenance.archive(1).archived
    assert state(lw.Table.open(table.location)) == [("a", 1), ("b", 1), ("z", 3)]


@both_archives
def test_changes_that_need_cleaned_files_are_refused_after_archival_too(tmp_path, version):
    table = create_orders(tmp_path, version=version)
    table.upsert(batch(order("a", 1)))
    (until,) = busy(table, 1)
    table.upsert(batch(order("a", 2)))
    table.delete_partitions(["region=eu"])
    busy(table, 3, start=2)
    table.maintenance.clean(retain_commits=1)
    table.maintenance.archive(1)
    with pytest.raises(lw.TimeRangeError, match="cleaning has removed"):
        table.changes("earliest", until.completed).to_arrow()
    assert not Path(table.location, "region=eu").exists()


@pytest.mark.slow
def test_a_history_file_that_hudis_upgrade_named_backwards_is_read_and_merged(tmp_path):
    table = create_orders(tmp_path, timeline_commits=1)
    commits = busy(table, 4)
    table.maintenance.archive()
    folder = Path(table.location, ".hoodie/timeline/history")
    (file,) = folder.glob("*.parquet")
    backwards = file.rename(folder / f"{commits[2].requested}_{commits[1].requested}_0.parquet")
    (folder / "manifest_1").write_text((folder / "manifest_1").read_text().replace(file.name, backwards.name))

    for seq in range(5, 14):
        commits += busy(table, 1, seq)
        assert table.history(summaries=True, archived=True) == commits
        table.maintenance.archive()

    assert (folder / f"{commits[0].requested}_{commits[-2].requested}_1.parquet").exists()
