"""The files in deploy/, put through their own tools and real servers. Docker itself is not needed."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

import lakewright as lw
from lakewright.project import Project
from tests.s3.server import KEY, SECRET
from tests.support.postgres import USER

pytestmark = pytest.mark.deploy

DEPLOY = Path(__file__).parents[2] / "deploy"
PASSWORDS = ("POSTGRES", "LAKEWRIGHT_DB", "SHOP_DB", "S3_ROOT", "LAKEWRIGHT_S3")
ENVIRONMENT = {f"{name}_PASSWORD": f"password of {name}" for name in PASSWORDS}


def run(*command, status=0, **environment):
    assert shutil.which(command[0]), f"This test needs {command[0]} on PATH."
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]} | environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def compose(status=0, **environment):
    options = "--env-file", os.devnull, "--file", DEPLOY / "compose.yaml"
    return run("docker-compose", *options, "config", "--format", "json", status=status, **environment)


def test_compose_publishes_on_loopback_alone_and_mounts_what_exists():
    services = json.loads(compose(**ENVIRONMENT))["services"]
    ports = {(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())}
    assert ports == {("webserver", "127.0.0.1"), ("metrics", "127.0.0.1")}
    mounts = [mount for each in services.values() for mount in each.get("volumes", ()) if mount["type"] == "bind"]
    assert [Path(mount["source"]).is_file() for mount in mounts] == [True] * 4
    variables = [item for each in services.values() for item in each.get("environment", {}).items()]
    assert {value for name, value in variables if "PASSWORD" in name or "SECRET" in name} == set(ENVIRONMENT.values())


def test_only_the_runs_and_the_store_share_a_network_with_dask():
    services = json.loads(compose(**ENVIRONMENT))["services"]
    networks = {name: set(each["networks"]) for name, each in services.items() if "dask" in each["networks"]}
    both = {"dask", "default"}
    assert networks == {"lakewright-dask": {"dask"}, "dask-worker": {"dask"}, "code": both, "s3": both}


@pytest.mark.parametrize("missing", ENVIRONMENT)
def test_compose_refuses_to_start_without_a_password(missing):
    assert missing in compose(status=1, **{name: value for name, value in ENVIRONMENT.items() if name != missing})


def test_helm_reads_the_values_as_the_other_tests_do(tmp_path):
    """With a chart that only prints them, since Dagster's own is not on any package index."""
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: echo, version: 1.0.0}")
    (tmp_path / "templates" / "values.yaml").write_text("{{ toYaml .Values }}")
    printed = run("helm", "template", tmp_path, "--values", DEPLOY / "helm-values.yaml", HOME=str(tmp_path))
    assert yaml.safe_load(printed) == yaml.safe_load((DEPLOY / "helm-values.yaml").read_text())


def test_hadolint_passes_the_dockerfile():
    assert run("hadolint", "--failure-threshold", "style", DEPLOY / "Dockerfile") == ""


def test_postgresql_runs_the_script_that_makes_the_databases(postgres_server):
    psql = Path(run("pg_config", "--bindir").strip(), "psql")
    connection = "-h", "127.0.0.1", "-p", str(postgres_server.port), "-At", "-v", "ON_ERROR_STOP=1"
    run(psql, *connection, "-U", USER, "-f", DEPLOY / "compose" / "databases.sql", **ENVIRONMENT)
    assert run(psql, *connection, "-U", "shop", "-c", "SELECT tablename FROM pg_publication_tables") == "orders\n"
    run(psql, *connection, "-U", "lakewright", "-c", "CREATE TABLE may_create ()")


@pytest.fixture
def grant(s3, s3_server, tmp_path, monkeypatch):
    """Become the user that the stack's own script makes, under the policy less some actions."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "lakewright")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", ENVIRONMENT["LAKEWRIGHT_S3_PASSWORD"])

    def grant(without=None):
        policy = json.loads((DEPLOY / "iam-policy.json").read_text())
        for statement in policy["Statement"]:
            statement["Action"] = [action for action in statement["Action"] if action != without]
        policy["Statement"] = [statement for statement in policy["Statement"] if statement["Action"]]
        (file := tmp_path / "policy.json").write_text(json.dumps(policy))
        root = {"S3_URL": s3_server.endpoint, "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        run("sh", DEPLOY / "compose" / "bucket.sh", HOME=str(tmp_path), POLICY_FILE=str(file), **root, **ENVIRONMENT)

    return grant


def a_tables_life(s3_server, folder):
    for name, rows in (("export", "a,1\nb,1"), ("change", "a,2")):
        s3_server.client.put_object(Bucket="lake", Key=f"landing/{name}.csv", Body=f"id,seq\n{rows}\n")
    orders = {
        "key": "id",
        "ordering": "seq",
        "type": "merge_on_read",
        "initial_load": {"files": "s3://lake/landing/export.csv"},
        "sources": {"drops": {"files": "s3://lake/landing/change*.csv"}},
    }
    file = folder / "lakewright.yaml"
    file.write_text(yaml.safe_dump({"root": f"s3://lake/tables/{folder.name}", "tables": {"orders": orders}}))
    with Project.open(file) as project:
        assert len([*project.load("orders"), *project.ingest("orders")]) == 2
        table = project.table("orders")
        assert table.maintenance.compact().slices == 1
        table.upsert(pa.table({"id": ["b"], "seq": [2]}))
        assert table.maintenance.clean(retain_versions=1).files
        table.maintenance.archive(keep_commits=1)
        assert project.monitor.check("orders").passed
        assert table.scan().to_arrow()["seq"].to_pylist() == [2, 2]


def test_the_iam_policy_is_enough_for_a_tables_life_and_reaches_no_further(grant, s3_server, tmp_path):
    grant()
    a_tables_life(s3_server, tmp_path)
    large = pa.table({"id": range(40), "noise": [os.urandom(2**20) for _ in range(40)]})
    table = lw.Table.create("s3://lake/tables/in-parts", large.schema, key="id")
    assert table.bulk_insert(large).summary.rows_inserted == 40
    with pytest.raises(lw.StorageError):
        lw.Table.create("s3://lake/landing/table", large.schema, key="id")


@pytest.mark.parametrize("action", ["s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject"])
def test_no_action_of_the_iam_policy_can_be_spared(grant, s3_server, tmp_path, action):
    grant(without=action)
    with pytest.raises(lw.LakewrightError, match=r"(?i)denied|forbidden|permission"):
        a_tables_life(s3_server, tmp_path)
