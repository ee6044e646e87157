"""A new kind of side file is one class and one registration."""

from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.side_files.kind import Damage, SideFileKind, instant_of
from lakewright.side_files.registry import SIDE_FILE_KINDS
from tests.support.faults import run_and_kill_before_commit

NOTES = ".hoodie/lakewright/notes"


class Notes(SideFileKind):
    """A commit may have a note, named after its instant. A checkpoint at `lost` stands for one that is gone."""

    def is_complete(self, storage, commit):
        return "lost" not in commit.checkpoints.values()

    def unreferenced(self, retained):
        kept = {each.requested for each in retained.timeline.by_completion if each.last_time >= retained.since}
        kept |= retained.timeline.savepoints
        return [path for path in self.paths(retained.timeline.storage) if instant_of(path) not in kept]

    def find_damage(self, snapshot):
        empty = (path for path in self.paths(snapshot.storage) if not snapshot.storage.get(path))
        return [Damage(path, "It is empty.", instant_of(path)) for path in empty]


@pytest.fixture
def table(tmp_path):
    SIDE_FILE_KINDS.append(Notes(NOTES, named_after_instant=True, copied_by_migration=True))
    yield lw.Table.create(tmp_path / "orders", rows(1).schema, key="id", ordering="seq")
    SIDE_FILE_KINDS.pop()


def rows(seq):
    return pa.table({"id": [1], "seq": [seq]})


def write_note(table, time, text="a note"):
    table.context.storage.put_if_absent(f"{NOTES}/{time}.txt", text.encode())
    return time


def commit_with_note(table, seq):
    return write_note(table, table.upsert(rows(seq)).requested)


def notes(table):
    return sorted(path.stem for path in Path(table.location, NOTES).iterdir())


def test_cleaning_deletes_what_no_retained_commit_or_savepoint_needs(table):
    saved, _, _, last = (commit_with_note(table, seq) for seq in range(4))
    table.maintenance.savepoint(saved)

    table.maintenance.clean(retain_versions=1)

    assert notes(table) == [saved, last]


def test_a_restore_deletes_those_of_the_commits_that_it_discards(table):
    first, _ = commit_with_note(table, 1), commit_with_note(table, 2)

    table.maintenance.restore(first)

    assert notes(table) == [first]


def test_a_rollback_deletes_those_of_a_dead_write(table):
    first = commit_with_note(table, 1)
    run_and_kill_before_commit(table, "import pyarrow; table.upsert(pyarrow.table({'id': [1], 'seq': [2]}))")
    dead = write_note(table, table.history()[-1].requested)

    assert table.maintenance.rollback().rolled_back == (dead,)
    assert notes(table) == [first]


def test_a_commit_that_has_lost_one_gets_no_savepoint(table):
    lost = table.upsert(rows(1), checkpoint=lw.CheckpointMove("notes", None, "lost"))
    table.upsert(rows(2), checkpoint=lw.CheckpointMove("notes", "lost", "found"))

    with pytest.raises(lw.TimeRangeError):
        table.maintenance.savepoint(lost.requested)
    assert table.maintenance.savepoint().files == 1


def test_a_migration_copies_them(table, tmp_path):
    time = commit_with_note(table, 1)

    table.migrate(tmp_path / "migrated", type="merge_on_read")

    assert notes(lw.Table.open(tmp_path / "migrated")) == [time]


def test_the_doctor_reports_a_damaged_one(table):
    time = write_note(table, table.upsert(rows(1)).requested, text="")

    (finding,) = table.maintenance.doctor().findings

    assert (finding.kind, finding.subject, finding.is_error) == ("damaged_file", f"{NOTES}/{time}.txt", True)


@pytest.mark.usefixtures("every_base_file_has_a_key_file")
def test_every_side_file_of_a_table_belongs_to_a_registered_kind(tmp_path):
    many = pa.table({"id": range(3), "seq": range(3)})
    table = lw.Table.create(tmp_path, many.schema, key="id", ordering="seq", type="merge_on_read")
    table.upsert(many, checkpoint=lw.CheckpointMove("drops", None, "list-1", {"list-1": b"a.csv"}))
    table.delete(many[:1])
    table.upsert(many[1:2])
    table.maintenance.archive(keep_commits=1)

    stored = [path.relative_to(tmp_path) for path in (tmp_path / ".hoodie/lakewright").rglob("*") if path.is_file()]

    assert {"tombstones", "checkpoints", "keys", "digests"} <= {path.parent.name for path in stored}
    assert set(map(str, stored)) == {path for kind in SIDE_FILE_KINDS for path in kind.paths(table.context.storage)}
