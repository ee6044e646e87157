"""`lakewright demo`, from its runs to its shutdown. The tests share one stack, and the last one stops it."""

import signal
from contextlib import suppress

import psutil
import pytest

from lakewright.config.project import load_project
from tests.stack.deployment import Command

pytestmark = pytest.mark.stack


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("demo") / "sample"


@pytest.fixture(scope="module")
def demo(folder):
    with Command("demo", folder) as stack:
        yield stack


@pytest.fixture(scope="module")
def project(demo, folder):
    return load_project(folder)


def runs_on_job_page(demo, job):
    return demo.runs(pipelineName=job, tags=[{"key": ".dagster/repository", "value": "__repository__@lakewright"}])


def test_the_demo_s_runs_are_on_the_pages_of_their_jobs_and_assets(demo, project):
    for job in ("ingest", *project.windows, "clean"):
        assert runs_on_job_page(demo, job)[-1]["status"] == "SUCCESS"

    for name, table in project.tables.items():
        commits = demo.asset([name], "assetMaterializations { metadataEntries { label } }")["assetMaterializations"]
        assert commits
        for commit in commits:
            assert {"instant", "rows_inserted", "bytes_written"} <= {e["label"] for e in commit["metadataEntries"]}
        if table.initial_load:
            stats = demo.asset([name, "initial_load"], "partitionStats { numPartitions numMaterialized }")
            assert stats["partitionStats"]["numMaterialized"] == stats["partitionStats"]["numPartitions"] > 0
    assert "lakewright read " in demo.output()


def test_a_run_of_the_demo_can_be_re_executed(demo):
    text = """mutation($id: String!) {
        launchRunReexecution(reexecutionParams: {parentRunId: $id, strategy: ALL_STEPS}) {
            ... on LaunchRunSuccess { run { id } } ... on Error { message } } }"""

    answer = demo.query(text, id=runs_on_job_page(demo, "clean")[-1]["id"])

    assert demo.outcome(answer["run"]["id"]) == "SUCCESS"


def test_only_loopback_is_listened_on(demo):
    listening = set()
    for process in demo.processes():
        with suppress(psutil.NoSuchProcess):
            listening |= {tuple(c.laddr) for c in process.net_connections() if c.status == psutil.CONN_LISTEN}

    assert ("127.0.0.1", demo.port) in listening
    assert {address for address, _ in listening} == {"127.0.0.1"}


def test_sigterm_stops_every_process(demo):
    processes = demo.processes()
    assert len(processes) > 3

    assert demo.stop(signal.SIGTERM) == 0

    assert [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
