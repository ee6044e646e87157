"""Dagster's real webserver and daemon, as deployed or as `lakewright demo` starts them, and the UI's GraphQL calls."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil

SCRIPTS = Path(sysconfig.get_path("scripts"))
LAKEWRIGHT = str(SCRIPTS / "lakewright")
DEPLOY = Path(__file__).parents[2] / "deploy"
NO_CALLS_OUT = {"DAGSTER_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
REPOSITORY = {"repositoryLocationName": "lakewright", "repositoryName": "__repository__"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}"
        time.sleep(1)
    return result


class Stack:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._started = []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()
        self._output.close()

    def kill(self):
        """End every process at once, as a crash of the machine does."""
        for process in self._started:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        while self._started:
            self._started.pop().wait()

    def output(self):
        self._output.seek(0)
        return self._output.read()

    def processes(self):
        roots = [psutil.Process(process.pid) for process in self._started]
        return [each for root in roots for each in (root, *root.children(recursive=True))]

    def _spawn(self, *command, **environment):
        process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **NO_CALLS_OUT, **environment},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._started.append(process)

    def _await(self, condition, what):
        eventually(lambda: condition() or any(each.poll() is not None for each in self._started), what)
        assert all(each.poll() is None for each in self._started), self.output()

    def query(self, text, **variables):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=240)
        body = json.dumps({"query": text, "variables": variables})
        connection.request("POST", "/graphql", body, {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
        connection.close()
        assert "errors" not in answer, answer
        (data,) = answer["data"].values()
        return data

    def launch(self, job, **selection):
        text = """mutation($selector: JobOrPipelineSelector!) { launchRun(executionParams: {selector: $selector}) {
            __typename ... on LaunchRunSuccess { run { id } } ... on Error { message } } }"""
        answer = self.query(text, selector={**REPOSITORY, "jobName": job, **selection})
        assert "run" in answer, answer
        return answer["run"]["id"]

    def terminate(self, run_id):
        answer = self.query("mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=run_id)
        assert answer["__typename"] == "TerminateRunSuccess"

    def runs(self, **filters):
        text = "query($filter: RunsFilter) { runsOrError(filter: $filter) { ... on Runs { results { id status } } } }"
        return self.query(text, filter=filters)["results"]

    def status(self, run_id):
        return self.runs(runIds=[run_id])[0]["status"]

    def outcome(self, run_id):
        eventually(lambda: self.status(run_id) in ("SUCCESS", "FAILURE", "CANCELED"), f"run {run_id} to end")
        return self.status(run_id)

    def asset(self, path, fields):
        text = "query($key: AssetKeyInput!) { assetNodeOrError(assetKey: $key) { ... on AssetNode { FIELDS } } }"
        return self.query(text.replace("FIELDS", fields), key={"path": path})

    def checks(self, table):
        """What the asset graph shows for each of the table's checks."""
        fields = (
            "assetChecksOrError { ... on AssetChecks { checks { name executionForLatestMaterialization { status } } } }"
        )
        checks = self.asset([table], fields)["assetChecksOrError"]["checks"]
        return {each["name"]: (each["executionForLatestMaterialization"] or {}).get("status") for each in checks}


class Command(Stack):
    """`lakewright ui` or `lakewright demo`."""

    def __init__(self, *arguments):
        super().__init__()
        self._arguments = arguments

    def start(self):
        # As with `uv tool install`: no environment on PATH.
        self._spawn(LAKEWRIGHT, *self._arguments, "--port", self.port, PATH=os.defpath)
        self._await(lambda: self.url in self.output(), "the UI")

    def stop(self, number):
        self._started[0].send_signal(number)
        return self._started[0].wait(60)


class Deployment(Stack):
    """The three processes of deploy/compose.yaml, on its instance and its workspace, with history in PostgreSQL."""

    def __init__(self, project_file, home, database):
        super().__init__()
        shutil.copy(DEPLOY / "dagster.yaml", home)
        self._code_port = free_port()
        self._settings = {
            "DAGSTER_HOME": str(home),
            "DAGSTER_LOGS": str(home / "logs"),
            "DAGSTER_POSTGRES_URL": database.url.replace("+psycopg:", "+psycopg2:"),
            "DAGSTER_CODE_HOST": "127.0.0.1",
            "DAGSTER_CODE_PORT": str(self._code_port),
            "LAKEWRIGHT_PROJECT": str(project_file),
            "LAKEWRIGHT_UI_URL": self.url,
        }

    def start(self):
        workspace = ("-w", DEPLOY / "workspace.yaml")
        code = ("api", "grpc", "-m", "dagster_lakewright.workspace")
        self._spawn(SCRIPTS / "dagster", *code, "-h", "127.0.0.1", "-p", self._code_port, **self._settings)
        self._await(lambda: _listens(self._code_port), "the code server")
        self._spawn(SCRIPTS / "dagster-webserver", *workspace, "-h", "127.0.0.1", "-p", self.port, **self._settings)
        self._await(lambda: _listens(self.port), "the webserver")
        self._spawn(SCRIPTS / "dagster-daemon", "run", *workspace, **self._settings)


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def browser_page():
    """Fails if a page asks for anything beyond loopback."""
    from playwright.sync_api import sync_playwright

    chromium, hosts = shutil.which("chromium"), set()
    assert chromium, "This test needs chromium on PATH."
    quiet = ["background-networking", "component-update", "quic", "sync"]
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{each}" for each in quiet)]
        page = playwright.chromium.launch(executable_path=chromium, args=arguments).new_page()
        page.set_default_timeout(240_000)
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield page
    assert hosts - {None} == {"127.0.0.1"}
