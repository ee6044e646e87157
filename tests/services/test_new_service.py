"""A new service is one module, `sweeping.py`, and one registration."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.project.shop import Shop

ROOT = Path(__file__).parents[2]

# Commands and settings are built from the registry on import, so the registration comes first, in a new process.
REGISTER_AND_USE = """
import sys
from lakewright.config.services import SERVICES, Option, ServiceEntry

option = Option("at_most", "count", "Delete no more files than this.")
entry = ServiceEntry("sweep", "tests.services.sweeping:Sweep", "sweeping", "Delete temporary files.", (option,))
SERVICES.append(entry)

from tests.services.test_new_service import use_everywhere
use_everywhere(sys.argv[1])
"""


@pytest.mark.slow
def test_a_registered_service_reaches_python_commands_windows_health_and_dagster(tmp_path):
    done = subprocess.run([sys.executable, "-c", REGISTER_AND_USE, tmp_path], cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-5:] == ["python", "commands", "windows", "job", "sensor"]


def use_everywhere(folder):
    from lakewright.project import Project

    shop = Shop(Path(folder))
    shop.configure(windows={"auto": {"cron": "0 0 * * *"}, "named": {"cron": "0 1 * * *", "services": "sweep"}})
    with Project.open(shop.file) as project:
        list(project.load("orders"))
        table = Path(project.table("orders").location)
        for use in (use_in_python, use_in_commands, use_in_windows, use_in_job, use_in_sensor):
            for name in ("a.tmp", "b.tmp"):
                (table / name).touch()
            use(project, table)
            assert not list(table.glob("*.tmp")), use
            print(use.__name__.removeprefix("use_in_"))


def use_in_python(project, table):
    maintenance = project.table("orders").maintenance
    assert [(need.service, need.files) for need in maintenance.health().needs] == [("sweep", 2)]
    assert maintenance.run("sweep", at_most=1).files == 1
    assert [(each.need.service, str(each)) for each in maintenance.auto()] == [("sweep", "swept 1")]


def use_in_commands(project, table):
    from typer.testing import CliRunner

    from lakewright.cli.main import app

    def lakewright(*arguments):
        return CliRunner().invoke(app, ["--project", str(project.config.file), *arguments]).stdout

    assert "Delete temporary files." in lakewright("--help")
    assert "orders: sweep is due: temporary files lie about" in lakewright("status")
    assert lakewright("sweep", "orders", "--dry-run") == "orders: would sweep 2\n"
    assert lakewright("sweep", "orders", "--at-most", "1") == "orders: swept 1\n"
    assert lakewright("maintain", "orders") == "orders: swept 1 (due: temporary files lie about)\n"
    assert [run.counts for run in project.runs("orders", kinds=["sweeping"])] == [{"files": 1}, {"files": 1}]


def use_in_windows(project, table):
    assert str(project.run_window("auto").tables[0]) == "swept 2"
    (table / "c.tmp").touch()
    assert str(project.run_window("named").tables[0]) == "swept 1"


def local_runs(project):
    import dagster as dg

    from dagster_lakewright.local.runs import LocalRuns

    return LocalRuns(project.config, dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}))


def use_in_job(project, table):
    assert local_runs(project).job("sweep", tables=["orders"], at_most=5).totals == {"sweep_files": 2}


def use_in_sensor(project, table):
    import dagster as dg

    from dagster_lakewright import build_definitions

    runs, definitions = local_runs(project), build_definitions(project)
    project.monitor.sweep()
    with dg.build_sensor_context(instance=runs.instance, resources=definitions.resources) as context:
        (request,) = definitions.resolve_sensor_def("due_services").evaluate_tick(context).run_requests
    assert runs.job("maintain", **request.run_config["ops"]["maintain"]["config"]).totals == {"sweep_files": 2}


def test_the_registry_and_a_windows_hooks_start_without_the_engine():
    def imported_by(module):
        code = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not imported_by("lakewright.cli.main") & {"pydantic", "pyarrow", "lakewright.services"}
    assert not imported_by("lakewright.project.windows.hooks.function") & {"pydantic", "pyarrow", "sqlalchemy"}
    assert not imported_by("lakewright.project.windows.hooks.supervisor") & {"pyarrow", "lakewright.table"}
