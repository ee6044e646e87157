"""Dagster's webserver and daemon serve one project on loopback, and are started and stopped as one."""

import os
import signal
import socket
import subprocess
import sys
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import filelock
import psutil

from dagster_lakewright.workspace import LOCATION_NAME, PROJECT_VARIABLE, WORKSPACE_FILE, prepare_home
from lakewright.errors import BusyError, ConfigError, LakewrightError
from lakewright.monitoring.metrics import DEFAULT_PORT, serving
from lakewright.project import Project

_HOST = "127.0.0.1"
_STOP_SECONDS = 20


class UiError(LakewrightError):
    """Dagster stopped by itself. The message names its log."""


@contextmanager
def claim(project_file: Path, port: int) -> Iterator[Path]:
    """Refuse early what would fail late: a port in use, or a second daemon on one instance. Yield the home."""
    home = prepare_home(project_file)
    try:
        lock = filelock.FileLock(home / "ui.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise BusyError(f"The UI of {project_file} is running already. Use that one, or stop it first.") from None
    with lock:
        if not 0 < port < 2**16:
            raise ConfigError(f"{port} is not a port. Choose one from 1 to 65535 with --port.")
        try:
            socket.create_server((_HOST, port)).close()
        except OSError as error:
            cause = os.strerror(error.errno or 0).lower()
            raise ConfigError(f"The UI cannot listen on port {port}: {cause}. Choose another with --port.") from None
        yield home


@contextmanager
def serving_metrics(project_file: Path, port: int | None) -> Iterator[None]:
    """Serve the figures to Prometheus. The default port may be another project's, which is no reason to stop."""
    with Project.open(project_file) as project, ExitStack() as served:
        try:
            taken = served.enter_context(serving(project.monitor, port or DEFAULT_PORT))
            print(f"Metrics are at http://{_HOST}:{taken}/metrics", flush=True)
        except ConfigError as error:
            if port:
                raise
            print(f"{str(error).removesuffix('.')} with --metrics-port.", flush=True)
        yield


def serve(project_file: Path, home: Path, port: int) -> None:
    """Run until a KeyboardInterrupt, then stop every process that was started."""
    log_file = home / "ui.log"
    print(f"Starting Dagster. Its log is {log_file}", flush=True)
    dagster = _start(project_file, home, port, log_file)
    # Remembered as they appear: once `dagster dev` has died, its children can no longer be found through it.
    processes: set[psutil.Process] = {dagster}
    announced = False
    try:
        while dagster.poll() is None:
            processes = _with_descendants(processes)
            if not announced and _is_serving(port):
                _announce(f"http://{_HOST}:{port}")
                announced = True
            time.sleep(1 if announced else 0.25)
        raise UiError(f"Dagster stopped by itself. The cause is at the end of {log_file}")
    except KeyboardInterrupt:
        print("Stopping Dagster.", flush=True)
    finally:
        _stop(processes)


def _start(project_file: Path, home: Path, port: int, log_file: Path) -> psutil.Popen:
    command = [sys.executable, "-m", "dagster", "dev", "-w", WORKSPACE_FILE, "--host", _HOST, "--port", str(port)]
    settings = {"DAGSTER_HOME": str(home), "DAGSTER_DISABLE_TELEMETRY": "1", PROJECT_VARIABLE: str(project_file)}
    settings["LAKEWRIGHT_UI_URL"] = f"http://{_HOST}:{port}"  # for the links in alerts
    command += ["--log-level", "warning"]  # At `info` the daemon writes a line for every tick, for as long as it runs.
    env = os.environ | settings
    with log_file.open("wb") as log:
        return psutil.Popen(command, cwd=home, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _is_serving(port: int) -> bool:
    # Unlike urllib, this never goes through a proxy.
    with suppress(OSError, HTTPException), closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
        connection.request("GET", "/server_info")
        return connection.getresponse().status == 200
    return False


def _announce(url: str) -> None:
    print(f"The UI is at {url} (Ctrl-C stops it)", flush=True)
    # With no desktop, `webbrowser` would start a text browser in this terminal.
    has_desktop = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.stdin.isatty() and sys.stdout.isatty() and has_desktop:
        webbrowser.open(f"{url}/locations/{LOCATION_NAME}/asset-groups/lakewright")


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in sorted(processes, key=lambda process: process.pid):
        with suppress(psutil.NoSuchProcess):
            if process not in found and process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.update([process, *process.children(recursive=True)])
    return found


def _stop(processes: set[psutil.Process]) -> None:
    """Interrupt them all, as Ctrl-C does, so that runs end and release their leases. Kill what is left."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    processes = _with_descendants(processes)
    _send(processes, signal.SIGINT)
    deadline = time.monotonic() + _STOP_SECONDS
    while (processes := _with_descendants(processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    _send(processes, signal.SIGKILL)


def _send(processes: set[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
