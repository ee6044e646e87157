import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest
import yaml

from dagster_lakewright import LakewrightProjectComponent, LakewrightTranslator, build_definitions, workspace
from lakewright.errors import ConfigError
from tests.orchestration.shop import DEFAULTS, RARELY, Shop


def repository(shop, translator=None):
    definitions = build_definitions(shop.file, translator)
    dg.Definitions.validate_loadable(definitions)
    return definitions.get_repository_def()


def test_each_table_is_an_asset_with_checks_downstream_of_its_sources_and_its_load(shop):
    graph = repository(shop).asset_graph

    orders = graph.get(dg.AssetKey("orders"))
    assert orders.parent_keys == {dg.AssetKey(["orders", "initial_load"]), dg.AssetKey(["orders", "drops"])}
    assert {key.name for key in orders.check_keys} >= {"stuck_instant", "freshness", "source_lag", "quarantined_rows"}
    assert len(graph.get_all_asset_keys()) == 6


def test_a_component_gives_its_prefix_and_group_to_tables_and_their_sources(shop):
    component = LakewrightProjectComponent(project=str(shop.file), key_prefix=["lake"], group_name="shop")

    graph = repository(shop, component).asset_graph

    assert graph.get(dg.AssetKey(["lake", "orders"])).group_name == "shop"
    assert graph.get(dg.AssetKey(["lake", "orders", "drops"])).group_name == "shop"


def test_schedules_follow_the_project_file_and_all_automation_starts_enabled(tmp_path):
    windows = {"late-night": {"cron": "30 2 * * *", "timezone": "Europe/Paris", "duration": "1h", "tables": "orders"}}
    shop = Shop(tmp_path, windows=windows, ingestion={"cron": "*/5 * * * *"}, cleaning={"cron": "0 4 * * *"})

    found = repository(shop)

    assert {s.name: (s.job_name, s.cron_schedule, s.execution_timezone) for s in found.schedule_defs} == {
        "ingest": ("ingest", "*/5 * * * *", "UTC"),
        "late_night": ("late_night", "30 2 * * *", "Europe/Paris"),
        "clean": ("clean", "0 4 * * *", "UTC"),
        "cluster": ("cluster", RARELY, "UTC"),
    }
    assert {each.default_status.value for each in (*found.schedule_defs, *found.sensor_defs)} == {"RUNNING"}
    window = found.get_job("late_night")
    assert window.run_tags["dagster/max_runtime"] == "3600"


def test_loading_opens_no_table_and_no_database(tmp_path):
    shop = Shop(tmp_path, control="nosuchdatabase://")
    (tmp_path / "lake").write_text("a file, where the tables should be")

    assert repository(shop).has_job("nightly")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["changes", "lake", "lakewright.yaml"]


def test_a_table_keeps_its_name_whatever_dagster_allows_for_steps(tmp_path):
    names = ("shop.order-lines", "class", "2024", "ingest", "config")

    keys = repository(Shop(tmp_path, tables=names)).asset_graph.get_all_asset_keys()

    assert {key.path[0] for key in keys} == set(names)


@pytest.mark.parametrize("name", ["clean", "ingest", "load", "dead-runs", "stream_a", "global"])
def test_a_window_whose_name_is_taken_is_refused_by_name(tmp_path, name):
    shop = Shop(tmp_path, windows={name: {"cron": "0 0 * * *"}})

    with pytest.raises(ConfigError, match=f"lakewright.yaml: window '{name}'"):
        build_definitions(shop.file)


def test_no_window_can_take_the_name_of_a_job_or_sensor(tmp_path):
    found = repository(Shop(tmp_path, defaults=DEFAULTS | {"workload": "constant"}, windows={}))
    names = [each.name for each in (*found.get_all_jobs(), *found.sensor_defs) if not each.name.startswith("__")]

    with pytest.raises(ConfigError) as refusal:
        build_definitions(Shop(tmp_path, windows={name: {"cron": RARELY} for name in names}).file)

    assert str(refusal.value).count("which is taken") == len(names) > 15


@pytest.mark.slow
def test_loading_does_not_import_the_engine(shop):
    code = f"import sys, dagster_lakewright as d; d.build_definitions({str(shop.file)!r}); print(*sys.modules)"

    assert "lakewright.table" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_a_translator_moves_a_table_with_its_load_and_its_check(shop):
    class InRaw(LakewrightTranslator):
        def get_asset_spec(self, table):
            return super().get_asset_spec(table).replace_attributes(key=["raw", table.name], group_name="raw")

    graph = repository(shop, InRaw()).asset_graph

    assert graph.get(dg.AssetKey(["raw", "orders", "initial_load"])).group_name == "raw"
    assert dg.AssetCheckKey(dg.AssetKey(["raw", "orders"]), "stuck_instant") in graph.asset_check_keys


@pytest.mark.slow
def test_the_check_can_run_alone_and_then_ingests_nothing(loaded, runs):
    loaded.change("orders", "1.csv", (1, 2, "paid"))
    definitions = build_definitions(loaded.file)

    result = dg.materialize(
        [*definitions.assets, *definitions.asset_checks],
        selection=dg.AssetSelection.checks_for_assets("orders"),
        resources=definitions.resources,
        instance=runs.instance,
    )

    assert [check.passed for check in result.get_asset_check_evaluations()] == [True] * 10
    assert len(loaded.instants("orders")) == 1


def test_the_workspace_loads_the_project_that_the_variable_names(shop, monkeypatch):
    (entry,) = yaml.safe_load((Path(__file__).parents[2] / "workspace.yaml").read_text())["load_from"]
    monkeypatch.setenv("LAKEWRIGHT_PROJECT", str(shop.file))

    assert entry["python_module"] == {"module_name": workspace.__name__, "location_name": workspace.LOCATION_NAME}
    assert workspace.defs().resolve_job_def("nightly").name == "nightly"


def test_the_workspace_without_a_project_file_says_how_to_name_one(tmp_path, monkeypatch):
    monkeypatch.delenv("LAKEWRIGHT_PROJECT", raising=False)
    monkeypatch.chdir(tmp_path)

    with pytest.raises(ConfigError, match=r"no project file at .*lakewright\.yaml\. Set LAKEWRIGHT_PROJECT"):
        workspace.defs()
