"""After another engine's commits, the tombstones and checkpoints are still right."""

import random

import pytest

import lakewright as lw
from lakewright.commit.checkpoints import CheckpointMove
from tests.support.faults import Intercepted, is_data_file, once
from tests.support.outsider import Outsider
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state

both_types = pytest.mark.parametrize("type", TABLE_TYPES)


def shared(folder, type="merge_on_read", **settings):
    table = create_orders(folder, type, small_file_limit=0, **settings)
    table.upsert(batch(order("a", 10), order("b", 10), order("u", 10, region="us")))
    return table, Outsider(table)


def assert_buried_at(table, key, seq, region="eu"):
    table.upsert(batch(order(key, seq - 1, region=region)))
    assert key not in dict(state(table))
    table.upsert(batch(order(key, seq, region=region)))
    assert [row for row in state(table) if row[0] == key] == [(key, seq)]


@both_types
@pytest.mark.parametrize("version", [6, 9])
def test_their_delete_takes_the_ordering_value_of_the_row_that_it_removes(tmp_path, type, version):
    table, they = shared(tmp_path, type, version=version)
    they.upsert(order("a", 20))
    they.delete("a", "b")
    assert_buried_at(table, "a", 20)
    assert_buried_at(table, "b", 10)


def test_a_logged_delete_with_a_higher_value_of_its_own_keeps_that(tmp_path):
    table, they = shared(tmp_path)
    they.delete_at("a", 50)
    assert_buried_at(table, "a", 50)


@both_types
def test_a_key_that_they_revive_loses_its_tombstone(tmp_path, type):
    table, they = shared(tmp_path, type)
    table.upsert(batch(order("a", 30, deleted=True), order("b", 30, deleted=True)))
    table.maintenance.compact()
    they.upsert(order("a", 5))
    table.delete(batch(order("a", 6)))
    assert_buried_at(table, "a", 6)
    assert_buried_at(table, "b", 30)


def test_a_row_that_loses_to_our_logged_delete_revives_nothing(tmp_path):
    table, they = shared(tmp_path)
    table.upsert(batch(order("a", 30, deleted=True)))
    they.upsert(order("a", 15))
    assert "a" not in dict(state(table))
    table.maintenance.compact()
    assert_buried_at(table, "a", 30)


@both_types
def test_a_move_and_a_dropped_partition_leave_no_tombstone(tmp_path, type):
    table, they = shared(tmp_path, type)
    they.upsert(order("a", 20, region="us"))
    they.run(lambda table: table.delete_partitions(["region=us"]))
    they.run(lambda table: table.insert_overwrite(batch(order("b", 1), order("c", 1))))
    table.upsert(batch(order("a", 1), order("u", 1)))
    assert state(table) == [("a", 1), ("b", 1), ("c", 1), ("u", 1)]


@both_types
def test_their_overwrite_leaves_tombstones_for_the_keys_that_it_leaves_out(tmp_path, type):
    table, they = shared(tmp_path, type)
    table.upsert(batch(order("b", 12)))
    they.run(lambda table: table.insert_overwrite(batch(order("a", 1))))
    table.upsert(batch(order("a", 2), order("b", 11)))
    assert state(table) == [("a", 2), ("u", 10)]
    assert_buried_at(table, "b", 12)


@pytest.mark.parametrize("version", [6, 9])
def test_their_delete_is_found_after_their_compaction_and_archival(tmp_path, version):
    table, they = shared(tmp_path, version=version)
    they.delete("a")
    they.compact()
    they.upsert(order("b", 11))
    they.archive()
    assert len(table.history()) == 1
    assert_buried_at(table, "a", 10)


@both_types
def test_after_their_cleaning_a_revival_is_still_found_and_a_delete_is_forgotten(tmp_path, type):
    table, they = shared(tmp_path, type)
    table.upsert(batch(order("u", 30, region="us", deleted=True)))
    table.maintenance.compact()
    they.upsert(order("u", 5, region="us"))
    they.delete("a")
    they.upsert(order("u", 6, region="us"))
    they.compact()
    they.clean()
    table.upsert(batch(order("a", 1), order("u", 7, region="us", deleted=True)))
    assert ("a", 1) in state(table)
    assert_buried_at(table, "u", 7, "us")


@both_types
@pytest.mark.parametrize("they_clean", [False, True])
def test_a_delete_that_their_cleaning_hid_is_announced_once(tmp_path, type, they_clean, caplog):
    table, they = shared(tmp_path, type)
    they.delete("a")
    they.compact()
    if they_clean:
        they.clean()
    caplog.clear()
    for seq in (1, 2):
        table.upsert(batch(order("z", seq)))
    assert caplog.text.count("cleaned their files") == they_clean

    table.delete(batch(order("a", 10)))
    assert_buried_at(table, "a", 10)


@both_types
def test_our_services_store_the_tombstones_before_they_clean_the_evidence_away(tmp_path, type):
    table, they = shared(tmp_path, type)
    they.upsert(order("c", 10))
    they.delete("a")
    table.maintenance.compact()
    table.maintenance.cluster()
    assert table.maintenance.clean(retain_versions=1).files
    table.maintenance.archive(keep_commits=1)
    assert len(table.file_slices(all_versions=True)) == 2
    assert_buried_at(table, "a", 10)


def test_a_cleaning_commits_nothing_where_they_deleted_nothing(tmp_path):
    table, they = shared(tmp_path, "copy_on_write")
    they.upsert(order("a", 11))
    table.maintenance.clean(retain_versions=1)
    assert [each.action for each in table.history()] == ["commit", "commit", "clean"]


@both_types
def test_only_the_file_groups_that_they_changed_are_read_and_only_once(tmp_path, type):
    table, they = shared(tmp_path, type, key_scope="partition")
    they.delete("a")
    read = []
    watched = lw.Table.open(Intercepted(table.location, lambda how, path: how == "read_range" and read.append(path)))
    for expected in ({"region=eu"}, set()):
        read.clear()
        watched.upsert(batch(order("x", 1, region=f"new {len(expected)}")))
        assert {path.partition("/")[0] for path in read} - {".hoodie"} == expected


@pytest.mark.parametrize("version", [6, 9])
def test_a_delete_that_commits_during_our_write_is_followed_by_the_next(tmp_path, version):
    table, they = shared(tmp_path, version=version)
    busy = lw.Table.open(Intercepted(table.location, once(is_data_file, lambda: they.delete("u", region="us"))))
    busy.upsert(batch(order("a", 11)))
    table.maintenance.compact()
    assert_buried_at(table, "u", 10, "us")


def test_a_late_row_does_not_slip_past_a_delete_under_non_blocking_concurrency(tmp_path):
    table, they = shared(tmp_path, buckets=1, concurrency="non_blocking")
    lw.Table.open(Intercepted(table.location, once(is_data_file, lambda: they.delete("a")))).upsert(
        batch(order("a", 5))
    )
    assert "a" not in dict(state(table))


def test_in_version_8_no_row_is_logged_after_their_delete_of_its_key(tmp_path):
    table, they = shared(tmp_path, version=8)
    they.delete("a")
    table.upsert(batch(order("a", 9), order("b", 11), order("u", 11, region="us")))
    assert [len(each.logs) for each in table.file_slices()] == [2, 1]
    table.upsert(batch(order("a", 10), order("u", 12, region="us")))
    assert [len(each.logs) for each in table.file_slices() if each.partition == "region=us"] == [2]
    assert not any(each.logs for each in table.file_slices() if each.partition == "region=eu")
    assert state(table) == [("a", 10), ("b", 11), ("u", 12)]


def test_under_first_wins_a_key_that_they_delete_stays_out(tmp_path):
    table, they = shared(tmp_path, merge="first_wins", ordering=None)
    they.delete("a")
    table.upsert(batch(order("a", 99)))
    assert "a" not in dict(state(table))


def test_a_migration_takes_their_deletes_along(tmp_path):
    table, they = shared(tmp_path)
    they.delete("a")
    assert table.migrate(tmp_path / "new", type="copy_on_write").tombstones_carried == 1
    assert_buried_at(lw.Table.open(tmp_path / "new"), "a", 10)


def test_a_write_that_they_roll_back_takes_its_checkpoint_and_tombstones_with_it(tmp_path):
    table, they = shared(tmp_path)
    table.upsert(batch(order("u", 11, region="us")), checkpoint=CheckpointMove("feed", None, "1"))
    plan = table.maintenance.compact(step="schedule")
    write = table.upsert(batch(order("a", 30, deleted=True)), checkpoint=CheckpointMove("feed", "1", "2"))
    assert table.maintenance.compact(step="execute").instant.requested == plan.instant.requested
    table.maintenance.archive(keep_commits=2)
    they.roll_back(write)
    assert table.checkpoints() == {"feed": "1"}
    table.upsert(batch(order("a", 11)))
    assert state(table) == [("a", 11), ("b", 10), ("u", 11)]


@pytest.mark.slow
@pytest.mark.parametrize(("type", "seed"), [("copy_on_write", 0), ("merge_on_read", 1)])
def test_random_turns_agree_with_a_dictionary(tmp_path, type, seed):
    chance, rows, dead = random.Random(seed), {}, {}
    table = create_orders(tmp_path, type, memory_budget=1024 if seed else None)
    they = Outsider(table)
    for _ in range(25):
        keys, seq, turn = chance.sample("abcdef", 3), chance.randint(1, 40), chance.randrange(6)
        if turn == 0 and rows:
            they.delete(*keys)
            dead |= {key: max(rows.pop(key), dead.get(key, 0)) for key in keys if key in rows}
        elif turn == 1:
            table.maintenance.compact()  # so that no logged delete has the last word
            keys = [key for key in keys if rows.get(key, 0) <= seq]
            they.upsert(*(order(key, seq) for key in keys))
            rows |= dict.fromkeys(keys, seq)
            dead = {key: value for key, value in dead.items() if key not in keys}
        elif turn == 2:
            table.maintenance.compact()
            table.maintenance.clean(retain_versions=1)
            table.maintenance.archive(keep_commits=1)
        else:
            table.upsert(batch(*(order(key, seq, deleted=turn == 3) for key in keys)))
            for key in (key for key in keys if seq >= rows.get(key, dead.get(key, 0))):
                rows.pop(key, None)
                (dead if turn == 3 else rows)[key] = seq
        assert dict(state(table)) == rows
