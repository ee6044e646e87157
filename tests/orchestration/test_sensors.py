import dagster as dg
import pytest

from dagster_lakewright import LakewrightResource, build_definitions
from dagster_lakewright.sensors import build_stuck_sensor
from lakewright.project import Project


@pytest.fixture
def tick(shop, runs):
    """Evaluate a sensor and record its events, as the daemon does. Gives each table's reported check."""
    cursors = {}

    def tick(sensor="stuck_instants"):
        if isinstance(sensor, str):
            sensor = build_definitions(shop.file).resolve_sensor_def(sensor)
        resources = {"lakewright": LakewrightResource(project_file=str(shop.file))}
        with dg.build_sensor_context(runs.instance, cursors.get(sensor.name), resources=resources) as context:
            result = sensor.evaluate_tick(context)
        cursors[sensor.name] = result.cursor
        for event in result.asset_events:
            runs.instance.report_runless_asset_event(event)
        return {event.asset_key.path[0]: event for event in result.asset_events}

    return tick


def passes(reported):
    return {table: check.passed for table, check in reported.items()}


def test_a_stuck_instant_turns_the_check_red_until_it_is_rolled_back(loaded, tick):
    assert passes(tick()) == {"orders": True, "customers": True}
    assert tick() == {}

    instant = loaded.plant_inflight("orders")
    reported = tick()
    assert passes(reported) == {"orders": False}
    assert instant in reported["orders"].description
    assert tick() == {}

    with Project.open(loaded.file) as project:
        project.clean("orders")
    assert passes(tick()) == {"orders": True}


def test_a_red_check_is_reported_again_when_a_later_commit_would_hide_it(loaded, runs, tick):
    loaded.plant_inflight("orders")
    tick()
    loaded.export("orders", "c.csv", (4, 1, "new"))

    runs.load("orders")

    assert passes(tick()) == {"orders": False}


def test_an_ingest_run_sets_the_check_as_the_sensor_would(loaded, runs, tick):
    loaded.plant_inflight("orders")
    loaded.change("orders", "1.csv", (1, 2, "paid"))

    runs.ingest()

    key = dg.AssetCheckKey(dg.AssetKey("orders"), "no_stuck_instant")
    assert runs.instance.get_latest_asset_check_evaluation_record(key).evaluation.passed is False
    assert tick() == {}


def test_a_broken_table_turns_red_and_does_not_stop_the_rest(loaded, tick):
    (loaded.folder / "lake" / "customers" / ".hoodie" / "hoodie.properties").write_bytes(b"\xff\x00 not properties")

    reported = tick()

    assert passes(reported) == {"customers": False, "orders": True}
    assert "cannot be read" in reported["customers"].description


def test_a_tick_that_runs_out_of_time_leaves_the_other_tables_to_the_next(tick):
    sensor = build_stuck_sensor({name: dg.AssetKey(name) for name in ("orders", "customers")}, budget_seconds=0)

    assert [list(tick(sensor)) for _ in range(3)] == [["customers"], ["orders"], []]


def test_partitions_follow_the_files_of_the_initial_load(shop, runs, tick):
    def files():
        return [key.rpartition("/")[2] for key in runs.instance.get_dynamic_partitions("orders_load_chunks")]

    tick("load_chunks")
    assert files() == ["a.csv", "b.csv"]

    shop.export("orders", "c.csv", (4, 1, "new"))
    (shop.folder / "exports" / "orders" / "a.csv").unlink()
    tick("load_chunks")
    assert files() == ["b.csv", "c.csv"]


def test_a_table_with_no_export_yet_does_not_stop_the_others_partitions(shop, runs, tick):
    (shop.folder / "exports" / "customers" / "a.csv").unlink()

    tick("load_chunks")

    assert len(runs.instance.get_dynamic_partitions("orders_load_chunks")) == 2
