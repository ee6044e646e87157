import json
import os
import pty
import subprocess
import sys

import pytest

from tests.project.shop import statuses

DEFAULTS = {"type": "merge_on_read", "key": "id", "ordering": "seq"}


def stored(shop):
    return sorted(path for path in (shop.folder / "lake").rglob("*") if path.is_file() and "lock" not in str(path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "would", "kind", "counted"),
    [
        (["compact", "--max-bytes", "1", "--max-time", "1h"], "would compact 1 file slice", "compaction", "slices"),
        (["compact", "--step", "schedule"], "would compact 1 file slice", "compaction", "slices"),
        (["compact-logs"], "would join 2 log files", "log_compaction", "slices"),
        (["cluster", "--sort-by", "status,id", "--order", "z"], "sorted z(status,id)", "clustering", "slices"),
        (["archive", "--keep-commits", 2], "would archive 1 instant", "archival", "archived"),
        (["savepoint", "--comment", "before"], "would save the commit", "savepoint", "files"),
    ],
)
def test_a_service_has_a_dry_run_a_report_and_a_ledger_entry(lakewright, shop, project, command, would, kind, counted):
    shop.drop("orders", "b,2,paid")
    lakewright("ingest")
    before = stored(shop)

    assert would in lakewright(*command, "orders", "--dry-run").stdout
    assert stored(shop) == before
    report = json.loads(lakewright(*command, "orders", "--json").stdout)

    run = project.runs("orders")[-1]
    assert (run.kind, run.reason, run.counts[counted]) == (kind, "on request", report[counted])
    assert report[counted] > 0
    assert stored(shop) != before
    assert statuses(project.table("orders")) == {"a": "paid", "b": "paid"}


@pytest.mark.slow
def test_a_scheduled_compaction_waits_for_its_execution(lakewright, project):
    assert "nothing to compact" in lakewright("compact", "orders", "--step", "execute").stdout
    assert "scheduled the compaction" in lakewright("compact", "orders", "--step", "schedule").stdout
    assert "compacted 1 file slice" in lakewright("compact", "orders", "--step", "execute").stdout
    assert "deleted 2 files" in lakewright("clean", "orders", "--retain-versions", 1).stdout


def test_expire_drops_the_partitions_whose_date_is_past(lakewright, shop):
    shop.configure(defaults=DEFAULTS | {"partition_by": "status", "partition_ttl": "30d", "partition_ttl_by": "date"})
    shop.write("exports/orders.csv", "a,1,2001-01-01", "b,1,2999-01-01")
    lakewright("load", "orders")

    assert "would drop 1 partition" in lakewright("expire", "orders", "--dry-run").stdout
    assert "(due: 1 partition past `partition_ttl`)" in lakewright("maintain", "lake/orders").stdout
    assert lakewright("read", "orders", "--columns", "id").stdout.split() == ["id", "b"]


def test_savepoints_are_listed_and_released(lakewright, project):
    commit = json.loads(lakewright("savepoint", "orders", "--comment", "[b]old\x1b", "--json").stdout)["commit"]

    assert r"[b]old\x1b" in lakewright("savepoint", "orders", "--list").stdout
    assert "released" in lakewright("savepoint", "orders", "--release", commit).stdout
    assert json.loads(lakewright("savepoint", "orders", "--list", "--json").stdout)["savepoints"] == []


@pytest.fixture
def spoilt(lakewright, shop, project):
    """A savepoint, and then a commit to regret."""
    assert "has no savepoint" in lakewright("restore", "orders", "--yes", status=1).stderr
    lakewright("savepoint", "orders")
    shop.drop("orders", "a,3,spoilt")
    (batch,) = project.ingest("orders")
    return batch.instant.requested


def test_restore_shows_what_it_discards_and_needs_a_yes(lakewright, project, spoilt):
    assert spoilt in lakewright("restore", "orders", "--dry-run").stdout
    refusal = lakewright("restore", "orders", status=1).stderr
    assert spoilt in refusal
    assert "--yes" in refusal
    assert statuses(project.table("orders"))["a"] == "spoilt"

    assert json.loads(lakewright("restore", "lake/orders", "--yes", "--json").stdout)["discarded"] == [spoilt]

    assert statuses(project.table("orders"))["a"] == "paid"
    assert project.runs("orders")[-1].kind == "restore"
    assert len(list(project.ingest("orders"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "left"), [("y", "paid"), ("n", "spoilt")])
def test_restore_asks_on_a_terminal_with_the_writers_paused(shop, project, spoilt, answer, left):
    terminal, its_input = pty.openpty()
    command = [sys.executable, "-c", "from lakewright.cli.main import main; main()", "restore", "orders"]
    with subprocess.Popen(command, cwd=shop.folder, stdin=its_input, stderr=subprocess.PIPE, text=True) as asking:
        assert "would restore" in asking.stderr.readline()
        holder = project.paused_by("orders")
        os.write(terminal, f"{answer}\n".encode())
        asking.communicate()
    os.close(terminal)
    os.close(its_input)

    assert "a restore" in holder
    assert (statuses(project.table("orders"))["a"], project.paused_by("orders")) == (left, None)


@pytest.mark.slow
def test_status_shows_every_table_though_one_is_broken(lakewright, shop, project):
    shop.configure(defaults=DEFAULTS | {"compact_after_commits": 1})
    lakewright("pause", "returns", "--reason", "audit")
    (shop.folder / "lake/orders/.hoodie/hoodie.properties").write_text("nonsense")

    text = lakewright("status", status=1).stdout
    orders, returns = json.loads(lakewright("status", "--json", status=1).stdout)["tables"]

    assert [line.split()[:2] for line in text.splitlines()[1:3]] == [["orders", "broken"], ["returns", "paused"]]
    assert "returns: compact is due: 1 slice past `compact_after_commits`" in text
    assert orders["error"] in text
    assert (returns["health"]["log_files"], "audit" in returns["paused_by"]) == (1, True)
    assert lakewright("resume", "returns").stdout == "returns: resumed\n"
    assert lakewright("status", "returns").stdout.splitlines()[1].split()[:2] == ["returns", "ok"]


def test_status_and_doctor_go_by_a_tables_own_stuck_after(lakewright, shop, project):
    for name in ("orders", "returns"):
        (shop.folder / f"lake/{name}/.hoodie/timeline/20200101000000000.deltacommit.requested").touch()
    shop.configure(alerts={"tables": {"orders": {"stuck_after": "5000w"}}})

    states = [each["state"] for each in json.loads(lakewright("status", "--json").stdout)["tables"]]

    assert states == ["ok", "stuck"]
    assert ["stuck" in lakewright("doctor", name).stdout for name in ("orders", "returns")] == [False, True]


def test_doctor_names_a_remedy_and_fails_only_for_errors(lakewright, shop, project):
    assert lakewright("doctor", "orders").stdout == "orders: sound (2 rows in 2 files)\n"
    (shop.folder / "lake/orders/notes.txt").write_text("mine")
    assert "Remedy: Move it out" in lakewright("doctor", "orders").stdout

    shop.damage_a_log_file("orders")

    assert "Remedy: Put it back from a backup" in lakewright("doctor", "orders", status=1).stdout
    assert json.loads(lakewright("doctor", "orders", "--json", status=1).stdout)["sound"] is False


def test_a_windows_dry_run_shows_the_plan_its_reasons_and_its_time(lakewright, shop, project):
    windows = {"nightly": {"cron": "0 0 * * *", "duration": "2s"}}
    shop.configure(defaults=DEFAULTS | {"compact_after_commits": 1}, windows=windows)
    before = stored(shop)

    text = lakewright("window", "nightly", "--dry-run").stdout
    plan = json.loads(lakewright("window", "nightly", "--dry-run", "--json").stdout)

    assert text.startswith("Window nightly (2s) would work on 1 table for about 1s.")
    assert text.count("1 slice past `compact_after_commits`") == 2
    assert (len(plan["steps"]), len(plan["carried"])) == (1, 1)
    assert stored(shop) == before
    assert project.window_runs("nightly") == []


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"sort_by": "statsu"}, "'statsu' is not a column"),
        ({"partition_ttl": "1d"}, "has no partitions"),
        ({"partition_by": "seq", "partition_ttl": "1d", "partition_ttl_by": "date"}, "column of dates or times"),
    ],
)
def test_validate_refuses_a_policy_that_no_service_could_follow(lakewright, shop, settings, problem, loaded):
    shop.configure(defaults=DEFAULTS | settings)
    if loaded:
        lakewright("load")

    assert problem in lakewright("validate", status=1).stderr


def test_validate_reports_every_problem_of_a_policy(lakewright, shop):
    shop.configure(defaults=DEFAULTS | {"sort_by": ["statsu", "colour"], "partition_ttl": "1d"})

    said = lakewright("validate", status=1).stderr

    assert "'statsu' is not a column" in said
    assert "'colour' is not a column" in said
    assert "has no partitions" in said
