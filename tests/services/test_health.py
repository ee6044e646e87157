import shutil
from datetime import timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import lakewright as lw
from tests.support.faults import Intercepted, run_and_kill_before_commit
from tests.support.tables import TABLE_TYPES, SteppingClock, batch, create_orders, files_in, order, state


@pytest.fixture
def table(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1), order("b", 1, region="us")))
    table.upsert(batch(order("a", 2), order("x", 2, deleted=True)))
    return table


def findings(table, **arguments):
    return [
        (each.kind, each.subject) for each in lw.Table.open(table.location).maintenance.doctor(**arguments).findings
    ]


def test_health_comes_from_metadata_alone(tmp_path):
    clock, calls = SteppingClock(), []
    table = create_orders(tmp_path, clock=clock, small_file_limit=0)
    assert (table.maintenance.health().needs, table.maintenance.doctor().findings) == ((), ())
    table.upsert(batch(order("x", 1, region="us"), order("y", 1, region="ap")))
    table.upsert(batch(order("y", 2, region="ap")))
    table.maintenance.compact()
    for id in "abcd":
        table.upsert(batch(order(id, 1)))
    table.upsert(batch(order("x", 2, region="us")))
    clock.advance(hours=7)

    watched = lw.Table.open(Intercepted(table.location, lambda *call: calls.append(call)), clock=clock)
    health = watched.maintenance.health(lw.Retention(period=timedelta(hours=1)))

    assert {method for method, path in calls if path.startswith("region=")} == {"list"}
    assert (health.file_groups, health.partitions, health.log_files, health.small_files) == (6, 3, 1, 4)
    assert (health.reclaimable_files, health.timeline_length, health.stuck) == (2, 8, ())
    assert round(health.read_optimized_age / timedelta(hours=1)) == 7
    assert 1.5 < health.partition_skew < 4
    assert [(need.service, need.reason) for need in health.needs] == [
        ("cluster", "4 small files"),
        ("compact", "1 slice past `compact_after`"),
        ("clean", "2 files past the retention"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_table_left_to_auto_stays_small_and_right(tmp_path, type):
    clock, rows = SteppingClock(), {}
    table = create_orders(tmp_path, type, clock=clock, timeline_commits=3, compact_after_commits=4)
    for seq in range(1, 41):
        table.upsert(batch(order(f"k{seq}", seq), order(f"k{seq // 2}", seq), order(f"k{seq // 3}", seq, deleted=True)))
        rows |= {f"k{seq}": seq, f"k{seq // 2}": seq}
        rows.pop(f"k{seq // 3}", None)
        clock.advance(hours=1)
        if seq % 5 == 0:
            files = files_in(table)
            foretold = table.maintenance.auto(lw.Retention(commits=2), dry_run=True)
            assert files_in(table) == files
            assert foretold[0].need == table.maintenance.auto(lw.Retention(commits=2))[0].need
            assert dict(state(lw.Table.open(table.location))) == rows
    assert len(table.history()) <= 8
    assert len([path for path in files_in(table) if "history" not in path]) < 60
    assert findings(table) == []


@pytest.mark.parametrize("which", ["base", "log", "tombstones"])
@pytest.mark.parametrize("harm", ["lost", "cut", "flipped"])
def test_the_doctor_names_a_harmed_file(table, which, harm):
    root, (eu, _) = Path(table.location), table.file_slices()
    tombstones = next(root.glob(".hoodie/lakewright/tombstones/*")).relative_to(root)
    path = root / {"base": eu.base.path, "log": eu.logs[0].path, "tombstones": tombstones}[which]
    content = bytearray(path.read_bytes())
    second_column = 0 if which == "log" else pq.read_metadata(path).row_group(0).column(0).total_compressed_size + 4
    content[second_column - 1] ^= 0xFF
    path.unlink() if harm == "lost" else path.write_bytes(content[:-9] if harm == "cut" else content)

    diagnosis = table.maintenance.doctor()

    assert [each.subject for each in diagnosis.findings] == [str(path.relative_to(root))]
    assert not diagnosis.is_sound
    assert "backup" in diagnosis.findings[0].remedy


def test_the_doctor_finds_a_doubled_key_and_its_remedy_works(table, tmp_path):
    path = Path(table.location, table.file_slices()[1].base.path)
    shutil.copy(path, path.with_name("0" * 8 + path.name[8:]))
    assert findings(table) == [("doubled_key", "b")]
    table.migrate(tmp_path / "rebuilt")
    assert state(lw.Table.open(tmp_path / "rebuilt")) == [("a", 2), ("b", 1)]


def test_the_doctor_tells_what_is_untidy_from_what_is_wrong(table):
    run_and_kill_before_commit(table, "table.upsert(batch(order('dead', 1, region='ap')))")
    Path(table.location, "region=us/export.csv").touch()
    assert sorted(findings(table, stuck_after=timedelta(0))) == [
        ("foreign_file", "region=us/export.csv"),
        ("stuck_instant", table.history()[-1].requested),
    ]
    for path in Path(table.location, ".hoodie/timeline").glob(f"{table.history()[-1].requested}*"):
        path.unlink()
    assert [kind for kind, _ in findings(table)] == ["orphan", "foreign_file"]
    assert table.maintenance.doctor().is_sound


def test_a_huge_backlog_is_cleaned_before_its_commits_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("lakewright.services.state.BACKLOG_COMMITS", 3)
    monkeypatch.setattr("lakewright.services.state.BACKLOG_FILES", 3)
    table, read = create_orders(tmp_path, "copy_on_write", sort_by="seq"), []
    for seq in range(6):
        table.upsert(batch(order("a", seq)))
    watched = lw.Table.open(Intercepted(table.location, lambda _, path: read.append(path)))
    found = watched.maintenance.health(lw.Retention(commits=1))
    assert (found.file_groups, found.reclaimable_files, [need.service for need in found.needs]) == (1, 5, ["clean"])
    assert len([path for path in read if path.endswith(".commit")]) <= 2
    assert [each.need.service for each in table.maintenance.auto(lw.Retention(commits=1))] == ["clean", "cluster"]
