"""We get from Spark's tables the rows that the reference release gets.

Set LAKEWRIGHT_SPARK_TABLES to a folder to keep the tables and Spark's answers from one run to the next.
"""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import lakewright as lw
from tests.spark.recording import Recording, prepare
from tests.spark.scenarios.registry import SCENARIOS

pytestmark = pytest.mark.spark

COMMIT_TIME = "_hoodie_commit_time"
META_COLUMNS = [
    COMMIT_TIME,
    "_hoodie_commit_seqno",
    "_hoodie_record_key",
    "_hoodie_partition_path",
    "_hoodie_file_name",
]
INSERT, UPDATE, DELETE = "i", "u", "d"
# Here Spark's commit times do not tell which rows changed. A late row that fills a gap may leave the old time,
# one that changes nothing may set a new time, and log compaction may set its own.
MISLEADING_COMMIT_TIMES = ("partial_update", "log_compaction")


def for_scenarios(chosen=lambda name: True):
    cases = [
        pytest.param(scenario, id=str(scenario), marks=[] if scenario.in_sample else [pytest.mark.spark_full])
        for scenario in SCENARIOS
        if chosen(scenario.name)
    ]
    return pytest.mark.parametrize("scenario", cases)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return Path(os.environ.get("LAKEWRIGHT_SPARK_TABLES") or tmp_path_factory.mktemp("tables")).resolve()


@pytest.fixture(scope="module")
def failures(request, root, spark):
    """Prepares the scenarios of all selected tests together, so that each release's Spark starts once."""
    items = (item for item in request.session.items if item.path == request.path)
    selected = {str(scenario): scenario for scenario in (item.callspec.params["scenario"] for item in items)}
    return prepare([Recording(scenario, root) for scenario in selected.values()], spark)


@pytest.fixture
def recording(scenario, root, failures):
    if failure := failures.get(str(scenario)):
        raise failure
    return Recording(scenario, root)


@pytest.fixture
def table(recording):
    return lw.Table.open(recording.files.path)


def text(value):
    """Compares exactly, whatever the order of fields and of a map's entries."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {text(value[name])}" for name in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(text, value)) + "]"
    return repr(value)


def texts(rows):
    return sorted(map(text, rows.to_pylist(maps_as_pydicts="strict")))


def data_of(rows):
    return rows.drop_columns([name for name in META_COLUMNS if name in rows.column_names])


def with_times_of_last_change(snapshots):
    """Successive snapshots, each row's commit time replaced by that of the first snapshot to hold it."""
    first_seen, corrected = {}, {}
    for time, snapshot in snapshots.items():
        rows = [text(row) for row in data_of(snapshot).to_pylist()]
        first_seen = {row: first_seen.get(row, time) for row in rows}
        corrected[time] = data_of(snapshot).append_column(COMMIT_TIME, pa.array([first_seen[row] for row in rows]))
    return corrected


def assert_same(scan, sparks, note=""):
    def flat_types(rows):
        return {field.name: None if pa.types.is_nested(field.type) else field.type for field in rows.schema}

    ours, sparks = scan.to_arrow(), data_of(sparks)
    assert texts(ours) == texts(sparks), note
    assert flat_types(ours) == flat_types(sparks), note


@for_scenarios()
@pytest.mark.parametrize("view", ["snapshot", "read_optimized"])
def test_views(table, recording, view):
    assert_same(table.scan(view), recording.answer(view))


@for_scenarios(lambda name: name != "no_meta_columns")
def test_keys_partition_paths_and_commit_times(table, recording):
    columns = ["_hoodie_record_key", "_hoodie_partition_path", COMMIT_TIME]
    if recording.scenario.name == "partial_update_payload" and recording.files.version < 9:
        columns.remove(COMMIT_TIME)  # Spark gives a row the time of a late version that lost.
    assert texts(table.scan(columns=columns).to_arrow()) == texts(recording.answer("snapshot").select(columns))


@for_scenarios()
def test_time_travel(table, recording):
    snapshots = recording.past_snapshots()
    assert snapshots
    for time, snapshot in snapshots.items():
        assert_same(table.scan(as_of=time), snapshot, f"as of {time}")


@for_scenarios(lambda name: name != "no_meta_columns")
def test_changes_are_the_rows_that_commits_in_the_range_wrote(table, recording):
    files, latest, past = recording.files, recording.answer("snapshot"), recording.past_snapshots()
    if recording.scenario.name.startswith(MISLEADING_COMMIT_TIMES):
        past = with_times_of_last_change(past)
        latest = past[files.commits()[-1].requested]
    # Version 6 goes by requested time, which rows carry even when their commit is archived.
    completions = {time: time for time in latest[COMMIT_TIME].to_pylist() if files.version == 6}
    completions |= files.archived_completions() | {commit.requested: commit.completed for commit in files.commits()}

    ends = {None: latest}
    for time, snapshot in past.items():
        # Where commits overlap, the table as of one's start is not the table at its completion.
        if all((other <= time) == (completed <= completions[time]) for other, completed in completions.items()):
            ends[completions[time]] = snapshot

    for until, snapshot in ends.items():
        assert_same(table.changes(since="earliest", until=until), snapshot, f"until {until}")
        for since in (time for time in sorted(completions.values()) if until is None or time < until):
            later = pa.array([time for time, completed in completions.items() if completed > since], pa.string())
            expected = snapshot.filter(pc.is_in(snapshot[COMMIT_TIME], later))
            assert_same(table.changes(since=since, until=until), expected, f"since {since} until {until}")


@for_scenarios(lambda name: name not in ("no_meta_columns", "archived_and_cleaned"))
def test_replaying_every_change_gives_sparks_snapshot(table, recording):
    rows = Counter()
    for change in table.changes(since="earliest", cdc=True).to_arrow().to_pylist(maps_as_pydicts="strict"):
        rows.subtract([text(change["before"])] if change["op"] != INSERT else [])
        rows.update([text(change["after"])] if change["op"] != DELETE else [])
    assert rows == Counter(texts(data_of(recording.answer("snapshot"))))


@for_scenarios(lambda name: name.startswith("cdc_"))
def test_cdc_agrees_with_sparks_query_wherever_that_agrees_with_its_snapshots(table, recording):
    def described(changes):
        return sorted(text([change["op"], change["before"], change["after"]]) for change in changes)

    def image(given, columns):
        row = json.loads(given or "null")
        return row and {name: row.get(name) for name in columns}

    ours = table.changes(since="earliest", cdc=True).to_arrow().to_pylist()
    confirmed, before = [], {}
    for time, snapshot in recording.past_snapshots().items():
        rows = data_of(snapshot)
        after = {row["id"]: row for row in rows.to_pylist()}
        differences = [
            {"op": UPDATE if old and new else INSERT if new else DELETE, "before": old, "after": new}
            for old, new in ((before.get(key), after.get(key)) for key in before | after)
            if old != new
        ]
        sparks = [
            {"op": change["op"]} | {side: image(change[side], rows.column_names) for side in ("before", "after")}
            for change in recording.answer("cdc").to_pylist()
            if change["ts_ms"] == time
        ]
        assert described(change for change in ours if change["instant"] == time) == described(differences), time
        if described(sparks) == described(differences):
            confirmed += sparks
        before = after
    assert {change["op"] for change in confirmed} == {INSERT, UPDATE, DELETE}


@for_scenarios(lambda name: name.startswith("partial_updates"))
def test_a_filter_never_shows_a_partial_update_without_its_base_row(table):
    assert table.scan(where="id IS NULL").count() == 0


@for_scenarios(lambda name: name == "archived_logs")
def test_a_lost_log_of_an_archived_commit_is_an_error(table, tmp_path):
    copy = shutil.copytree(table.location, tmp_path / "copy")
    log = next(each for each in table.file_slices() if each.logs).logs[0]
    (copy / log.path).unlink()
    with pytest.raises(lw.CorruptTableError, match=log.name):
        lw.Table.open(copy).scan()


@for_scenarios(lambda name: name == "clustering")
def test_clustering_doubles_no_version(table):
    versions = table.scan("all_versions", columns=["id", "seq", "_is_delete"]).to_arrow().to_pylist()
    assert len(versions) == len(set(map(text, versions))) > table.scan().count()
