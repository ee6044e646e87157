"""`catalog` in the project file, on the command line and in Dagster."""

import json

import dagster as dg
import pytest
from typer.testing import CliRunner

import lakewright as lw
from dagster_lakewright import build_definitions
from lakewright.cli.main import app
from lakewright.config.project import load_project
from tests.catalog.glue import RefusalError
from tests.catalog.lake import Lake, orders
from tests.s3.server import free_port


@pytest.fixture
def clock():
    return None


def run(lake, *arguments, status=0):
    result = CliRunner().invoke(app, [*arguments, "--project", str(lake.file)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def project_of(tmp_path, text):
    (tmp_path / "lakewright.yaml").write_text(text)
    return load_project(tmp_path)


def test_a_tables_catalog_settings_lie_over_the_projects(tmp_path):
    tables = project_of(
        tmp_path,
        """
        catalog: {type: glue, database: Lake, region: eu-west-1, catalog_id: 111122223333}
        defaults: {key: id}
        tables:
          shop.Orders: {}
          renamed: {catalog: {database: sales, table: returns}}
          elsewhere: {catalog: {type: hive, uri: "thrift://127.0.0.1"}}
          private: {catalog: null}
        """,
    ).tables
    found = {
        name: t.catalog and (t.catalog.database, t.catalog.table, t.catalog.catalog_id) for name, t in tables.items()
    }
    assert found == {
        "shop.Orders": ("lake", "shop_orders", "111122223333"),
        "renamed": ("sales", "returns", "111122223333"),
        "elsewhere": ("default", "elsewhere", None),
        "private": None,
    }


@pytest.mark.parametrize(
    ("catalog", "problem"),
    [
        ("{database: lake}", "catalog: needs a `type`"),
        ("{type: hive}", "needs its `uri`"),
        ("{type: hive, uri: 'http://me:hunter2@127.0.0.1'}", "thrift://HOST:PORT"),
        ("{type: glue, uri: 'thrift://127.0.0.1'}", "`uri` is a setting of type hive"),
        ("{type: glue, database: 'a b'}", "a name in a catalog is"),
        ("{type: glue, databse: lake}", "did you mean `database`"),
        ("{type: glue}", "default.orders_ro is taken by table 'orders'"),
    ],
)
def test_a_wrong_catalog_is_refused(tmp_path, catalog, problem):
    with pytest.raises(lw.ConfigError, match=problem) as refusal:
        project_of(
            tmp_path, f"catalog: {catalog}\ntables: {{orders: {{key: a, type: merge_on_read}}, orders_ro: {{key: a}}}}"
        )
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_sync_says_what_it_would_do_and_then_does_it(lake, glue):
    assert "is not a Hudi table" in run(lake, "sync", "orders", status=1).stderr
    lake.configure(catalog=None)
    lake.ingest(orders("eu", "us"))
    assert "has no catalog" in run(lake, "sync", "orders", status=1).stderr
    lake.configure()

    said = run(lake, "sync", "orders", "--dry-run").stdout
    assert (said, glue.names()) == (f"{glue.name}.orders: would create the table; would add 2 partitions\n", [])
    (entry,) = json.loads(run(lake, "sync", "orders", "--json").stdout)["entries"]
    assert (entry["created"], entry["partitions_added"], glue.names()) == (True, 2, ["orders"])
    assert run(lake, "sync", "orders").stdout == f"{glue.name}.orders: up to date\n"


@pytest.mark.slow
def test_validate_finds_a_name_that_is_taken_and_a_metastore_that_is_down(lake, glue, tmp_path):
    Lake(tmp_path / "other", glue.settings).ingest(orders("theirs"))
    lake.drop(orders("eu"))
    assert "points to" in run(lake, "validate", status=1).stderr
    lake.configure(catalog={"type": "hive", "uri": f"thrift://127.0.0.1:{free_port()}"})
    assert "is unreachable" in run(lake, "validate", status=1).stderr


@pytest.mark.slow
def test_dagster_syncs_after_its_runs_shows_the_check_and_retries_by_a_sensor(lake, glue):
    def deny(operation, request):
        raise RefusalError("AccessDeniedException")

    definitions, instance = build_definitions(lake.file), dg.DagsterInstance.ephemeral()

    def tick(sensor):
        with dg.build_sensor_context(instance, resources=definitions.resources, definitions=definitions) as context:
            return definitions.resolve_sensor_def(sensor).evaluate_tick(context)

    glue.server.interfere = deny
    lake.drop(orders("eu"))
    assert definitions.resolve_job_def("ingest").execute_in_process(instance=instance).success
    assert [each.check_name for each in tick("table_checks").asset_events if not each.passed] == ["catalog_sync"]

    glue.server.reset()
    (request,) = tick("due_syncs").run_requests
    assert definitions.resolve_job_def("sync_catalogs").execute_in_process(request.run_config, instance).success
    assert (glue.names(), tick("due_syncs").run_requests) == (["orders"], [])
