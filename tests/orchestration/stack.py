"""The real `lakewright ui` or `lakewright demo`, driven through the GraphQL calls that the UI makes."""

import json
import os
import signal
import socket
import subprocess
import sysconfig
import tempfile
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

LAKEWRIGHT = str(Path(sysconfig.get_path("scripts"), "lakewright"))
REPOSITORY = {"repositoryLocationName": "lakewright", "repositoryName": "__repository__"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}"
        time.sleep(0.3)
    return result


class Stack:
    def __init__(self, *arguments):
        self._arguments = [str(argument) for argument in arguments]
        self._process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [LAKEWRIGHT, *self._arguments, "--port", str(self.port)],
            env={**os.environ, "PATH": os.defpath},  # as with `uv tool install`: no environment on PATH
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        eventually(lambda: self.url in self.output() or self._process.poll() is not None, "the UI", 180)
        assert self._process.poll() is None, self.output()

    def stop(self, number):
        self._process.send_signal(number)
        return self._process.wait(60)

    def kill(self):
        """End every process at once, as a crash of the machine does."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()

    def output(self):
        self._output.seek(0)
        return self._output.read()

    def processes(self):
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def query(self, text, **variables):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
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

    def check_status(self, table):
        """What the asset graph shows for the table's check."""
        fields = "assetChecksOrError { ... on AssetChecks { checks { executionForLatestMaterialization { status } } } }"
        (check,) = self.asset([table], fields)["assetChecksOrError"]["checks"]
        return (check["executionForLatestMaterialization"] or {}).get("status")
