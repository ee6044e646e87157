"""The metadata table stays right and small, and reads are planned from it. Spark judges it in `tests/spark`."""

import shutil
from pathlib import Path

import hudi
import pytest
from typer.testing import CliRunner

import lakewright as lw
from lakewright.cli.main import app
from lakewright.commit import metadata_updater
from lakewright.commit.properties_file import update_properties
from lakewright.metadata.properties import unmaintained_indexes
from lakewright.snapshot.snapshot import Snapshot, load_properties
from lakewright.storage import LocalStorage
from tests.support.faults import Intercepted, Killed, dying_at, is_commit_point, once
from tests.support.listings import assert_lists_what_is_stored, hudis_listing, latest_listed_files
from tests.support.tables import ORDERS, SteppingClock, batch, create_orders, order, state

both_layouts = pytest.mark.parametrize("version", [6, 9])


def storage_of(table):
    return LocalStorage(Path(table.location))


def assert_right(table):
    assert_lists_what_is_stored(storage_of(table))
    assert table.maintenance.doctor().findings == ()


def kept(table, pattern):
    return sorted(Path(table.location, ".hoodie/metadata").glob(pattern))


def loaded(folder, **settings):
    table = create_orders(folder, **{"metadata_table": True, "small_file_limit": 0, **settings})
    table.upsert(batch(order("a", 1), order("b", 1), order("u", 1, region="us")))
    table.upsert(batch(order("a", 2), order("c", 2)))
    return table


def test_a_new_table_has_none_unless_asked(tmp_path):
    assert kept(loaded(tmp_path, metadata_table=None), "*") == []


@pytest.mark.parametrize(("version", "type"), [(6, "merge_on_read"), (8, "copy_on_write"), (9, "merge_on_read")])
def test_it_lists_what_is_stored_after_every_kind_of_step(tmp_path, version, type):
    table = loaded(tmp_path, version=version, type=type, clock=(clock := SteppingClock()))
    services, saved = table.maintenance, table.history()[-1].requested
    for step in [
        lambda: services.savepoint(saved),
        lambda: table.upsert(batch(order("a", 3), order("b", 3, deleted=True))),
        services.compact_logs,
        services.compact,
        lambda: services.cluster("status"),
        lambda: services.clean(retain_commits=1),
        lambda: services.restore(saved),
        lambda: services.release_savepoint(saved),
        lambda: table.insert_overwrite(batch(order("d", 4))),
        lambda: table.delete_partitions(["region=us"]),
        lambda: (clock.advance(days=9), table.upsert(batch(order("e", 5, region="asia")))),
        lambda: services.expire("7d"),
        lambda: table.upsert(batch(order("e", 6, region="asia"))),
        lambda: services.clean(retain_commits=1),
        lambda: services.archive(1),
    ]:
        step()
        assert_right(table)

    assert state(table) == [("e", 6)]
    assert list(hudis_listing(Snapshot.load(storage_of(table)).timeline)) == ["region=asia"]
    assert len(table.history()) < 4


def test_a_table_without_partitions(tmp_path):
    table = lw.Table.create(tmp_path, ORDERS, key="id", metadata_table=True)
    table.upsert(batch(order("a", 1)))
    table.upsert(batch(order("a", 2)))
    table.maintenance.clean(retain_versions=1)

    assert_right(table)
    assert state(table) == [("a", 2)]


@both_layouts
def test_it_is_built_for_an_existing_table_beside_a_write_that_then_fails(tmp_path, version):
    table = loaded(tmp_path, metadata_table=False, version=version)
    with pytest.raises(Killed):
        dying_at(table, is_commit_point).upsert(batch(order("a", 9), order("x", 9)))

    lw.Table.open(table.location, metadata_table=True).upsert(batch(order("u", 3, region="us")))
    table.maintenance.rollback()
    table.upsert(batch(order("c", 4)))  # a handle that never asked for it

    assert_right(table)
    assert state(table) == [("a", 2), ("b", 1), ("c", 4), ("u", 3)]


def test_a_write_that_began_before_it_was_built_is_listed(tmp_path):
    table = loaded(tmp_path, metadata_table=False)
    build = once(lambda method, _: method == "create", table.maintenance.rebuild_metadata_table)

    lw.Table.open(Intercepted(table.location, build)).upsert(batch(order("z", 3)))

    assert_right(table)


@both_layouts
def test_it_stays_small_unaided(tmp_path, monkeypatch, version):
    monkeypatch.setattr(metadata_updater, "_FEWEST_LOGS", 2)
    table = loaded(tmp_path, version=version)
    for seq in range(3, 15):
        table.upsert(batch(order("a", seq)))

    assert_right(table)
    assert len(kept(table, "files/*.hfile")) <= 4
    assert len(kept(table, "files/.*.log.*")) <= 8
    assert len(kept(table, ".hoodie/**/*.deltacommit")) <= 8
    assert kept(table, ".hoodie/archived/.commits*" if version < 8 else ".hoodie/timeline/history/*.parquet")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "version"), [("upsert", 6), ("upsert", 9), ("compact", 6), ("compact", 9), ("clean", 9)]
)
def test_a_process_may_die_at_any_change_of_it(tmp_path, monkeypatch, version, work):
    prepared = loaded(tmp_path / "prepared", version=version)
    prepared.upsert(batch(order("a", 9)))
    if work == "clean":
        prepared.maintenance.compact()
    monkeypatch.setattr(metadata_updater, "_FEWEST_LOGS", 3)
    run = {
        "upsert": lambda table: table.upsert(batch(order("a", 9), order("b", 1))),
        "compact": lambda table: table.maintenance.compact(),
        "clean": lambda table: table.maintenance.clean(retain_versions=1),
    }[work]

    for survived in range(100):
        table, calls = lw.Table.open(shutil.copytree(prepared.location, tmp_path / str(survived))), []

        def is_last(method, path, calls=calls, survived=survived):
            if is_commit_point(method, path) or (method in ("put_if_absent", "touch") and "/metadata/" in path):
                calls.append(path)
            return len(calls) > survived

        try:
            run(dying_at(table, is_last))
            break
        except Killed:
            current = {(file.path, file.size) for each in table.file_slices() for file in each.files}
            assert latest_listed_files(Snapshot.load(storage_of(table)).timeline) == current
            table.maintenance.rollback()
            run(table)
            assert_right(table)
            assert state(table) == [("a", 9), ("b", 1), ("c", 2), ("u", 1)]
    assert 7 <= survived < 99  # it had a compaction of its own to make


@both_layouts
def test_a_commit_that_storage_refuses_is_taken_out_again(tmp_path, version):
    table = loaded(tmp_path, version=version)

    def refuse():
        raise lw.StorageError("The disk is full.")

    with pytest.raises(lw.StorageError):
        lw.Table.open(Intercepted(table.location, once(is_commit_point, refuse))).upsert(batch(order("z", 3)))

    assert_right(table)
    assert len(kept(table, "files/.*.log.*")) == 2


@both_layouts
def test_reads_list_no_partition_and_see_no_pending_write(tmp_path, version):
    table = loaded(tmp_path, version=version)
    first = table.history()[0]
    with pytest.raises(Killed):
        dying_at(table, is_commit_point).upsert(batch(order("a", 9), order("z", 9)))
    listed = []
    reader = lw.Table.open(Intercepted(table.location, lambda method, path: method == "list" and listed.append(path)))

    assert state(reader) == [("a", 2), ("b", 1), ("c", 2), ("u", 1)]
    assert state(reader, partitions=["region=us"]) == [("u", 1)]
    assert state(reader, as_of=first.requested) == [("a", 1), ("b", 1), ("u", 1)]
    assert sorted(reader.changes(since=first.completed).to_arrow()["id"].to_pylist()) == ["a", "c"]
    assert [path for path in listed if not path.startswith(".hoodie")] == []


@pytest.mark.parametrize("harm", ["lost log", "cut log", "cut base", "lost folder"])
def test_damage_changes_no_read_is_found_and_is_mended(tmp_path, harm):
    table = loaded(tmp_path)
    log, base = kept(table, "files/.*.log.*")[-1], kept(table, "files/*.hfile")[0]
    {
        "lost log": log.unlink,
        "cut log": lambda: log.write_bytes(log.read_bytes()[:-20]),
        "cut base": lambda: base.write_bytes(base.read_bytes()[20:]),
        "lost folder": lambda: shutil.rmtree(base.parents[1]),
    }[harm]()

    assert state(table) == [("a", 2), ("b", 1), ("c", 2), ("u", 1)]
    diagnosis = table.maintenance.doctor()
    assert not diagnosis.is_sound
    assert {finding.kind for finding in diagnosis.findings} == {"metadata_table"}

    table.maintenance.rebuild_metadata_table()
    assert_right(table)


def test_a_commit_builds_one_again_that_is_gone(tmp_path):
    table = loaded(tmp_path)
    shutil.rmtree(Path(table.location, ".hoodie/metadata"))

    table.upsert(batch(order("a", 3)))

    assert_right(table)


def test_cleaning_and_doctor_see_an_orphan_that_it_does_not_list(tmp_path):
    table = loaded(tmp_path)
    base = table.file_slices()[0].base
    orphan = Path(table.location, base.path.replace(base.instant, str(int(base.instant) + 1)))
    shutil.copy(Path(table.location, base.path), orphan)

    assert [finding.kind for finding in table.maintenance.doctor().findings] == ["orphan"]
    assert table.maintenance.clean(all_orphans=True).orphans == 1
    assert_right(table)


def test_version_6_archives_no_commit_that_its_compaction_lacks(tmp_path):
    table = loaded(tmp_path, version=6)
    table.upsert(batch(order("b", 3)))
    with pytest.raises(Killed):  # between its two commits, which holds the compaction back
        dying_at(table, is_commit_point).upsert(batch(order("a", 9)))

    held = table.maintenance.archive(1)
    assert (held.archived, held.held_by) == (0, "The metadata table cannot be compacted yet.")

    table.maintenance.rollback()
    assert table.maintenance.archive(1).archived == 2
    assert_right(table)


def test_indexes_that_we_do_not_keep_go_before_a_commit_each_time(tmp_path):
    table = loaded(tmp_path)
    root, storage = Path(table.location, ".hoodie"), storage_of(table)
    for seq in (3, 4):
        for path in ("metadata/record_index/.hoodie_partition_metadata", ".index_defs/index.json"):
            storage.touch(f".hoodie/{path}")
        built = {"partitions": "files,record_index", "partitions.inflight": "secondary_index_status"}
        update_properties(storage, {f"hoodie.table.metadata.{key}": value for key, value in built.items()})
        assert unmaintained_indexes(load_properties(storage)) == ["record_index", "secondary_index_status"]
        at_commit = []
        look = once(
            is_commit_point, lambda found=at_commit: found.append(unmaintained_indexes(load_properties(storage)))
        )

        lw.Table.open(Intercepted(table.location, look)).upsert(batch(order("a", seq)))

        assert at_commit == [[]]
        assert [path.name for path in kept(table, "[a-z]*")] == ["files"]
        assert not (root / ".index_defs").exists()
    assert_right(table)


@pytest.mark.parametrize("version", [8, 9])
def test_the_hudi_package_reads_by_it(tmp_path, version):
    table = loaded(tmp_path, version=version)
    table.maintenance.archive(1)  # which compacts it
    table.upsert(batch(order("d", 3)))
    base = table.file_slices()[0].base
    shutil.copy(Path(table.location, base.path), Path(table.location, base.partition, f"ffff{base.name[4:]}"))

    assert sorted(id for rows in hudi.HudiTable(table.location).read() for id in rows["id"].to_pylist()) == [*"abcdu"]


def test_the_command_builds_and_drops_it(tmp_path):
    table = loaded(tmp_path, metadata_table=False)

    assert CliRunner().invoke(app, ["metadata", table.location, "--rebuild"]).exit_code == 0
    assert_right(table)
    assert CliRunner().invoke(app, ["metadata", table.location, "--drop"]).exit_code == 0
    assert kept(table, "*") == []


def test_no_commit_passes_hudis_indexer(tmp_path):
    table = loaded(tmp_path, outside_writers="take_turns")
    storage_of(table).touch(f".hoodie/timeline/{int(table.history()[-1].completed) + 1}.indexing.requested")
    update_properties(storage_of(table), {"hoodie.table.metadata.partitions.inflight": "record_index"})

    with pytest.raises(lw.BusyError, match="indexer"):
        table.upsert(batch(order("a", 3)))

    assert state(table)[0] == ("a", 2)


def test_once_dropped_it_stays_away(tmp_path):
    table = loaded(tmp_path)
    table.maintenance.drop_metadata_table()

    lw.Table.open(table.location).upsert(batch(order("a", 3)))

    assert kept(table, "*") == []
    assert state(table)[0] == ("a", 3)
