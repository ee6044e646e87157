"""A project whose tables are on S3, through the command line and Dagster."""

import json
import os
from datetime import UTC, datetime, timedelta

import dagster as dg
import pytest
from typer.testing import CliRunner

from dagster_lakewright import LakewrightResource, build_definitions
from dagster_lakewright.local.runs import LocalRuns, RunFailedError, run_all_jobs
from lakewright.cli.main import app
from lakewright.project import Project
from tests.project.shop import Shop, statuses
from tests.s3.server import BUCKET, KEY, SECRET, free_port

pytestmark = pytest.mark.s3

OPTIONS = {"endpoint_url": "${LAKE_ENDPOINT}", "key": "${LAKE_KEY}", "secret": "${LAKE_SECRET}"}


@pytest.fixture
def root(s3_server):
    return s3_server.new_url()


@pytest.fixture
def shop(tmp_path, monkeypatch, s3_server, root):
    """Only its storage options get in: the AWS chain has the same endpoint, but a wrong secret."""
    lake = {"LAKE_ENDPOINT": s3_server.endpoint, "LAKE_KEY": KEY, "LAKE_SECRET": SECRET}
    for name, value in (s3_server.environment | lake | {"AWS_SECRET_ACCESS_KEY": "wrong"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    shop = Shop(tmp_path)
    shop.configure(root=root.replace("s3:", "s3a:"), storage_options=OPTIONS)
    return shop


def lakewright(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert_no_secret(result.output.encode())
    return result.output


def assert_no_secret(content):
    assert os.environ["LAKE_SECRET"].encode() not in content
    assert os.environ["LAKE_KEY"].encode() not in content


def stored_beside(shop):
    """The ledger, and all that Dagster keeps."""
    return b"".join(path.read_bytes() for path in (shop.folder / ".lakewright").rglob("*") if path.is_file())


def test_every_command_takes_a_table_on_s3_by_name_or_url(shop, root, s3_server):
    url = f"{root}/orders"
    assert "not created yet" in lakewright("validate")
    assert s3_server.keys(root) == []

    shop.drop("orders", "a,2,paid")
    assert "2 inserted" in lakewright("load", "orders")
    assert "1 updated" in lakewright("ingest", f"{url}/")
    for table in ("orders", url):
        assert "paid" in lakewright("read", table)
        assert "paid" in lakewright("changes", table, "--since", "earliest")
        assert "seq=2, under event_time" in lakewright("explain", table, "a")
        assert "deltacommit" in lakewright("timeline", table)
        assert "1 log file" in lakewright("files", table)
        assert "would compact 1 file slice" in lakewright("compact", table, "--dry-run")
        assert "nothing to roll back" in lakewright("rollback", table)
    assert "orders: compacted 1 file slice" in lakewright("window", "nightly")

    shop.drop("orders", "b,2,sent")
    lakewright("ingest", "orders")
    lakewright("compact", url)
    assert "nothing to clean" in lakewright("clean", url)
    assert "deleted" in lakewright("clean", "orders", "--retain-commits", "1")
    assert "is valid" in lakewright("validate")
    with Project.open(shop.file) as project:
        assert statuses(project.table("orders")) == {"a": "paid", "b": "sent"}
    assert {path.name for path in shop.folder.iterdir()} == {".lakewright", "changes", "exports", "lakewright.yaml"}


def test_a_table_migrates_to_s3_within_it_and_back(shop, root):
    shop.configure(storage_options=OPTIONS)
    lakewright("load", "orders")
    assert f"path: {root}/orders\n" in lakewright("migrate", "orders", "--to", f"{root}/orders")

    shop.configure(root=root, storage_options=OPTIONS)
    assert "nothing new" in lakewright("load", "orders")
    assert f"path: {root}/orders-migrated\n" in lakewright("migrate", f"{root}/orders")
    assert "already holds a table" in lakewright("migrate", "orders", status=1)
    assert "inside" in lakewright("migrate", "orders", "--to", f"{root}/returns/new", status=1)
    assert json.loads(lakewright("migrate", "orders", "--to", "back", "--json"))["identical"]


def test_a_table_has_its_own_options_and_concurrency(shop, root):
    orders = {
        "path": root,
        "storage_options": {"secret": "${LAKE_SECRET}"},
        "concurrency": "non_blocking",
        "buckets": 2,
        "lock_expiry": "20s",
        "initial_load": {"files": "exports/orders.csv"},
    }
    shop.configure(tables={"orders": orders}, storage_options=OPTIONS | {"secret": "another's"})

    lakewright("load")

    assert "created" in lakewright("read", root)
    with Project.open(shop.file) as project:
        table = project.table("orders")
    assert (table.contract.concurrency, table.policy.lock_expiry) == ("non_blocking", timedelta(seconds=20))


def test_validate_finds_a_folder_that_holds_other_files(shop, root, s3_server):
    s3_server.client.put_object(Bucket=BUCKET, Key=f"{root.rpartition('/')[2]}/orders/notes.txt", Body=b"x")
    assert "holds files, but no Hudi table" in lakewright("validate", status=1)


def test_dagster_runs_every_job_and_sees_a_stuck_instant(shop, root, s3_server):
    shop.drop("orders", "a,2,paid")
    assert run_all_jobs(shop.file)[-2].totals["compact_log_files"] == 1
    assert_no_secret(stored_beside(shop))

    instant = (datetime.now(UTC) - timedelta(hours=2)).strftime("%Y%m%d%H%M%S000")
    key = f"{root.rpartition('/')[2]}/orders/.hoodie/timeline/{instant}.deltacommit.requested"
    s3_server.client.put_object(Bucket=BUCKET, Key=key, Body=b"")
    sensor = build_definitions(shop.file).resolve_sensor_def("table_checks")
    resources = {"lakewright": LakewrightResource(project_file=str(shop.file))}
    with dg.DagsterInstance.ephemeral() as instance, dg.build_sensor_context(instance, resources=resources) as context:
        (red,) = (each for each in sensor.evaluate_tick(context).asset_events if not each.passed)

    assert (red.asset_key.path, red.check_name) == (["orders"], "stuck_instant")
    assert "`lakewright rollback orders`" in " ".join(red.description.split())


@pytest.mark.parametrize("cause", ["bucket does not exist", "rejected the credentials", "unreachable"])
def test_a_store_that_cannot_be_used_is_a_clear_error_with_no_secret(shop, monkeypatch, cause):
    monkeypatch.setattr("lakewright.storage.s3.client._ATTEMPTS", 1)  # the retries take seconds
    if cause == "bucket does not exist":
        shop.configure(root="s3://no-such-bucket/cdc", storage_options=OPTIONS)
    elif cause == "rejected the credentials":
        monkeypatch.setenv("LAKE_SECRET", "hunter2")
    else:
        monkeypatch.setenv("LAKE_ENDPOINT", f"http://127.0.0.1:{free_port()}")

    named = ([command, "orders"] for command in ("load", "ingest", "read", "compact", "clean", "rollback", "migrate"))
    for command in (["validate"], ["window", "nightly", "--json"], *named):
        output = lakewright(*command, status=1)
        assert cause in output
        assert "Traceback" not in output
        assert "Unexpected" not in output
    assert "Traceback" in lakewright("--debug", "ingest", status=1)
    with LocalRuns.open(shop.file) as runs, pytest.raises(RunFailedError, match=cause):
        runs.ingest()

    assert cause.encode() in stored_beside(shop)
    assert_no_secret(stored_beside(shop))


@pytest.mark.parametrize("command", ["read", "ingest", "clean", "migrate"])
def test_credentials_in_a_url_are_refused_and_not_repeated(shop, command):
    assert "storage_options" in lakewright(command, f"s3://{KEY}:{SECRET}@{BUCKET}/orders", status=1)
