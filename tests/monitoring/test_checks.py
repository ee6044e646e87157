import shutil
import threading
from datetime import timedelta

import pytest

from lakewright.config.alerts import CHECKS
from lakewright.errors import ConfigError
from lakewright.monitoring.status import FIGURES
from lakewright.sources.files.source import FilesSource
from lakewright.storage.local import LocalStorage
from tests.control.clocks import wait_until
from tests.monitoring.watched import rows
from tests.s3.server import free_port

CONSTANT = {"type": "merge_on_read", "key": "id", "ordering": "seq", "workload": "constant"}


def test_a_healthy_table_passes_every_check_and_has_every_figure(watched):
    watched.shop.drop("orders", "a,3,sent")
    status = watched.monitor.check("orders")
    of_other_tables = ("catalog_sync", "log_gaps", "drift")
    assert (list(status.checks), status.passed) == ([name for name in CHECKS if name not in of_other_tables], True)
    assert status.figures.keys() == FIGURES.keys()
    assert [status.figures[name] for name in ("file_groups", "log_files", "lag")] == [1, 1, 1]
    watched.configure()
    assert watched.monitor.latest() == {"orders": status}


def test_a_table_that_awaits_its_first_load_is_not_broken(empty):
    assert empty.failing() == {}


def test_a_dead_write_is_stuck_once_it_is_old_and_until_it_is_rolled_back(watched):
    time = watched.plant()
    assert watched.failing() == {}
    watched.clock.skip(minutes=31)
    stuck = watched.failing()["stuck_instant"]
    assert (stuck.instant, stuck.remedy) == (time, "Run `lakewright rollback orders`.")
    watched.clock.skip(minutes=5)
    assert watched.failing()["stuck_instant"].since == stuck.since
    assert watched.failing("returns") == {}
    watched.project.table("orders").maintenance.rollback()
    assert watched.failing() == {}


def test_an_idle_source_is_never_stale_and_new_input_gets_its_own_time(watched):
    watched.configure(defaults=CONSTANT)
    watched.failing()
    watched.clock.skip(days=1)
    assert watched.failing() == {}
    watched.shop.drop("orders", "a,3,sent")
    assert watched.failing() == {}
    watched.clock.skip(minutes=11)
    assert "'drops' holds 1 file, and nothing was taken for 11m" in watched.failing()["freshness"].cause
    list(watched.project.ingest("orders"))
    assert watched.failing() == {}


def test_a_burst_table_is_stale_after_two_scheduled_runs_however_far_apart(watched):
    watched.configure({"ignore": "compaction_backlog"}, ingestion={"cron": "0 9 * * 1-5"})
    watched.shop.drop("orders", "a,3,sent")
    for time, failing in [("01T10:00", []), ("04T10:00", []), ("05T09:10", []), ("05T09:20", ["freshness"])]:
        watched.clock.set(f"2100-01-{time}Z")  # the 1st is a Friday
        assert list(watched.failing()) == failing


@pytest.mark.slow
def test_a_writer_that_advances_but_stays_behind_lags_and_is_not_stale(watched):
    watched.configure({"max_lag_files": 1}, defaults=CONSTANT)
    for seq in range(3, 7):
        watched.shop.drop("orders", f"a,{seq},sent")
    assert watched.failing() == {}
    batches = watched.project.ingest("orders")
    next(batches)
    watched.clock.skip(minutes=11)
    assert list(watched.failing()) == ["source_lag"]
    list(batches)
    assert watched.failing() == {}


def test_a_pause_excuses_waiting_input_unless_it_is_forgotten(watched):
    watched.configure(defaults=CONSTANT)
    watched.shop.drop("orders", "a,3,sent")
    watched.project.pause("orders", "a repair")
    watched.failing()
    watched.clock.skip(hours=5)
    assert watched.failing() == {}
    watched.project.resume("orders")
    assert watched.failing() == {}
    watched.project.pause("orders", "a repair")
    watched.clock.skip(hours=20)
    assert "a repair" in watched.failing()["freshness"].remedy


def test_a_pause_does_not_clear_a_table_that_was_stale_already(watched):
    watched.configure(defaults=CONSTANT)
    watched.shop.drop("orders", "a,3,sent")
    watched.failing()
    watched.clock.skip(minutes=11)
    assert list(watched.failing()) == ["freshness"]
    watched.project.pause("orders", "a repair")
    assert list(watched.failing()) == ["freshness"]


def test_old_or_large_logs_are_a_backlog_until_compaction(watched):
    watched.configure({"tables": {"returns": {"max_log_size": "10B"}}})
    assert (list(watched.failing()), list(watched.failing("returns"))) == ([], ["compaction_backlog"])
    watched.clock.skip(days=2, minutes=1)
    assert "view is 2d behind" in watched.failing()["compaction_backlog"].cause
    watched.project.table("orders").maintenance.compact()
    assert "compaction_backlog" not in watched.failing()


@pytest.mark.parametrize(("cleaning", "days"), [({"retain": "5d"}, 5), ({"retain_commits": 1}, 0)])
def test_cleaning_is_overdue_two_turns_after_files_pass_the_retention(watched, cleaning, days):
    watched.configure(cleaning=cleaning)
    table = watched.project.table("orders")
    table.maintenance.compact()
    watched.write("c"), watched.write("d")
    watched.failing()
    watched.clock.skip(days=days, hours=23)
    assert "cleaning_overdue" not in watched.failing()
    watched.clock.skip(hours=26)
    assert "cleaning_overdue" in watched.failing()
    table.maintenance.clean(retain_commits=1)
    assert "cleaning_overdue" not in watched.failing()


def test_small_files_fail_until_clustering(watched):
    watched.configure({"max_small_files": 3}, defaults=CONSTANT | {"small_file_limit": 0})
    table = watched.project.table("orders")
    for id in "cde":
        assert watched.failing() == {}
        table.bulk_insert(rows(id))
    assert watched.failing()["small_files"].cause == "The table has 4 small files."
    table.maintenance.cluster()
    assert watched.failing() == {}


def test_a_quarantined_row_fails_its_table(watched):
    watched.shop.drop("orders", *(f"k{n},3,sent" for n in range(20)), "z,,sent")
    list(watched.project.ingest("orders"))
    assert "1 row of source 'drops'" in watched.failing()["quarantined_rows"].cause
    watched.configure({"max_quarantined": 1})
    assert watched.failing() == {}


def test_a_vanished_column_fails_its_table_until_its_fate_is_settled(watched):
    def ingest(name, text):
        (watched.shop.folder / "changes" / "orders" / name).write_text(text)
        list(watched.project.ingest("orders"))

    ingest("008.csv", "id,seq\na,3\n")
    assert "'drops' no longer has the column 'status'" in watched.failing()["vanished_columns"].cause
    watched.configure(defaults={"type": "merge_on_read", "key": "id", "ordering": "seq", "dropped": ["status"]})
    assert watched.failing() == {}
    ingest("009.csv", "id,seq,status\na,4,new\n")
    assert "'status' again, which `dropped` still lists" in watched.failing()["vanished_columns"].cause
    watched.configure()
    assert watched.failing() == {}


def test_a_broken_table_turns_red_alone_and_keeps_its_last_verdicts(watched):
    watched.plant()
    watched.clock.skip(hours=1)
    assert watched.tell() == ["Alert: stuck instant, orders"]
    mend = watched.shop.damage_a_log_file("orders")
    assert watched.tell() == ["Alert: unreachable, orders"]
    failing = {name: list(status.failing) for name, status in watched.monitor.latest().items()}
    assert failing == {"orders": ["reachable", "stuck_instant"], "returns": []}
    mend()
    assert watched.tell() == ["Cleared: unreachable, orders"]


def test_a_table_that_has_vanished_is_not_taken_for_a_new_one(watched):
    watched.failing()
    shutil.rmtree(watched.shop.folder / "lake" / "orders")
    for _ in range(2):
        assert "It is gone" in watched.failing()["reachable"].cause


@pytest.mark.slow
def test_a_broker_that_is_down_turns_only_its_table_red(watched):
    kafka = {"bootstrap_servers": f"127.0.0.1:{free_port()}", "topic": "orders", "timeout": "1s"}
    watched.configure(tables={"orders": {"sources": {"cdc": {"kafka": kafka}}}, "returns": {}})
    assert watched.tell() == ["Alert: unreachable, orders"]
    assert "Source 'cdc' cannot be read." in watched.last_body
    assert kafka["bootstrap_servers"] in watched.last_body


@pytest.mark.slow
def test_a_source_that_hangs_or_crashes_hides_nothing_else_and_leaks_nothing(watched, monkeypatch):
    over = threading.Event()

    def lag(source, *_):
        if "orders" in source.config.files[0]:
            over.wait()
        raise OSError("password=hunter2")

    monkeypatch.setattr(FilesSource, "lag", lag)
    watched.configure({"check_timeout": "2s"})
    watched.plant()
    watched.clock.skip(hours=1)
    found = {status.table: status.failing for status in watched.monitor.sweep()}
    over.set()
    assert list(found["orders"]) == ["reachable", "stuck_instant"]
    assert "Source 'drops' cannot be read. It did not answer" in found["orders"]["reachable"].cause
    assert found["returns"]["reachable"].cause == "Source 'drops' cannot be read. OSError was raised."


def test_sweeps_that_run_out_of_time_go_round_every_table(empty):
    empty.configure(tables={f"t{number}": {} for number in range(20)})
    sweeps = [{status.table for status in empty.monitor.sweep(timedelta(0))} for _ in range(3)]
    assert [len(sweep) for sweep in sweeps] == [8, 8, 8]
    assert len(set().union(*sweeps)) == 20


@pytest.mark.slow
def test_a_table_that_is_slow_to_list_stays_green_holds_up_no_sweep_and_is_listed_once(watched, monkeypatch):
    listed, may_go_on, list_folder = [], threading.Event(), LocalStorage.list

    def slowly(storage, folder):
        if folder == "" and storage.location.endswith("orders"):
            listed.append(may_go_on.wait())
        return list_folder(storage, folder)

    def sweep():
        return {status.table: status.passed for status in watched.monitor.sweep(timedelta(seconds=60))}

    monkeypatch.setattr(LocalStorage, "list", slowly)
    watched.configure({"check_timeout": "2s"})
    assert sweep() == sweep() == {"returns": True}
    may_go_on.set()
    wait_until(lambda: sweep() == {"orders": True, "returns": True})
    assert len(listed) == 1


@pytest.mark.slow
def test_history_thins_out_and_stays_bounded(watched):
    watched.clock.set("2100-01-01T00:01Z")
    for minutes in (1, 5, 5, 60, 25 * 60):
        watched.failing()
        watched.clock.skip(minutes=minutes)
    assert [f"{time:%H:%M}" for time, _ in watched.monitor.history("orders")] == ["00:01", "00:07", "00:12", "01:12"]
    watched.failing()
    assert [f"{time:%H:%M}" for time, _ in watched.monitor.history("orders")] == ["00:01", "01:12", "02:12"]
    watched.clock.skip(days=14)
    watched.failing()
    assert len(watched.monitor.history("orders")) == 1


@pytest.mark.parametrize(
    ("alerts", "message"),
    [
        ({"tables": {"ordres": {}}}, "alerts.tables.ordres: is not a table"),
        ({"notify": ["hunter2"]}, "not a URL"),
        ({"ui_url": "https://me:hunter2@127.0.0.1"}, "with no password"),
        ({"ignore": ["stale"]}, "'freshness'"),
    ],
)
def test_wrong_settings_are_named_and_secrets_are_not(empty, alerts, message):
    with pytest.raises(ConfigError, match=message) as raised:
        empty.configure(alerts)
    assert "hunter2" not in str(raised.value)
