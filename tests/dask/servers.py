"""A real Dask scheduler and one-thread workers, each a process on loopback."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.s3.server import free_port

# Without a dashboard each still serves /health, by default on every interface.
_ON_LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


class LoopbackCluster(ExitStack):
    """A `with` block. `workers` are their processes by address."""

    def __init__(self, folder, environment=None, protocol="tcp"):
        super().__init__()
        self.port, self.protocol = free_port(), protocol
        self.address = f"{protocol}://127.0.0.1:{self.port}"
        self.log, self.workers = Path(folder, f"dask-{self.port}.log"), {}
        self._environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder)} | (environment or {})

    def __enter__(self):
        from distributed import Client

        with ExitStack() as failing:
            failing.push(self)
            self.scheduler = self._start("scheduler", "--port", str(self.port), "--protocol", self.protocol)
            self.client = Client(self.address, timeout=60, set_as_default=False)
            self.callback(self.client.close, timeout=2)
            failing.pop_all()
        return self

    def staff(self, count, cores=()):
        """Have that many workers. New ones are pinned to `cores` in turn."""
        self.workers = {address: each for address, each in self.workers.items() if each.poll() is None}
        for number in range(count - len(self.workers)):
            port, core = free_port(), cores[number] if cores else None
            options = "--no-nanny", "--nthreads", "1", "--memory-limit", "0", "--worker-port", str(port)
            process = self._start("worker", self.address, *options, "--protocol", self.protocol, core=core)
            self.workers[f"{self.protocol}://127.0.0.1:{port}"] = process
        deadline = time.monotonic() + 60
        while self.client.nthreads().keys() != self.workers.keys():
            if time.monotonic() > deadline or any(each.poll() is not None for each in self.workers.values()):
                raise RuntimeError(f"Dask's workers did not start: {self.log.read_text()}")
            time.sleep(0.05)

    def _start(self, *arguments, core=None):
        pinned = [] if core is None else ["taskset", "-c", str(core)]
        command = [*pinned, sys.executable, "-P", Path(__file__).with_name("node.py"), *arguments, *_ON_LOOPBACK]
        with self.log.open("ab") as output:
            process = subprocess.Popen(command, env=self._environment, stdout=output, stderr=output)
        self.callback(process.wait)
        self.callback(process.kill)
        return process
