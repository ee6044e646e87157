"""The supervisor process stops a table's outside writers, and restarts them once its standard input closes.

That happens however the window's process ends, a kill included. The supervisor also restarts them when the window's
time is up, or when it is terminated itself. It answers with a line of JSON after each hook.
"""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

from lakewright.clock import Clock
from lakewright.config.hooks import Hook, OutsideWriters
from lakewright.config.location import identity
from lakewright.control.database import ControlDatabase
from lakewright.control.heartbeat import LEASE_TIME, heartbeat
from lakewright.control.stops import WriterStop
from lakewright.errors import LakewrightError, StorageError

_STANDARD_ERROR = 2
_MOST_OUTPUT = 2**15
Event = Literal["refused", "busy", "stopped", "restarting", "restarted"]

_WAKE_SECONDS = 0.1
_SECONDS_BEFORE_RETRY = 1


@dataclass(frozen=True, slots=True)
class Hooks:
    """Each hook runs as a command of its own. What it is given stays text: nothing passes through a shell."""

    settings: OutsideWriters
    window: str
    table: str
    location: str
    folder: Path  # the project file's
    control: str | None = field(repr=False)

    def run(self, which: Literal["stop", "restart"]) -> str | None:
        """Run a hook, and say why it failed, if it did, without its arguments and output: they may hold secrets."""
        # Our standard error may be a pipe whose reader was killed, and writing to it would kill the hook.
        with tempfile.TemporaryFile() as output:
            failure = self._run(getattr(self.settings, which), output)
            size = os.fstat(output.fileno()).st_size
            with suppress(OSError):
                os.write(_STANDARD_ERROR, os.pread(output.fileno(), _MOST_OUTPUT, max(0, size - _MOST_OUTPUT)))
        return failure and f"The `{which}` hook {failure}."

    def _run(self, hook: Hook, output: IO[bytes]) -> str | None:
        seconds = self.settings.timeout.total_seconds()
        if isinstance(hook, str):
            command = [sys.executable, "-P", "-m", "lakewright.project.windows.hooks.function", hook, self.table]
        else:
            command = [argument.replace("{table}", self.table) for argument in hook]
        variables = {"TABLE": self.table, "LOCATION": self.location, "WINDOW": self.window}
        try:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=os.environ | {f"LAKEWRIGHT_{name}": value for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that the time limit ends what it has started, too
            )
        except OSError as error:
            return f"could not be started: {error.strerror}"
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"did not end within its `timeout` of {seconds:g} seconds, and was killed"
        return f"ended with status {status}; its output is on standard error" if status else None


@dataclass(frozen=True, slots=True)
class Request:
    """With no `stop_until`, a time of the system's clock, only make the restart that is owed."""

    hooks: Hooks
    token: str
    stop_until: float | None


class _Supervisor:
    def __init__(self, request: Request, database: ControlDatabase) -> None:
        self._until, self._hooks, self._must_end = request.stop_until, request.hooks, False
        self._stop = WriterStop(database, identity(self._hooks.location), self._hooks.window, request.token, Clock())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._end)

    def run(self) -> None:
        until = self._until
        try:
            # Recorded before the stop, so that the restart is owed even if this host goes down.
            if not self._stop.take(only_if_owed=until is None):
                return _send("busy")
        except LakewrightError as error:
            return _send("refused", str(error))
        with heartbeat(self._renew, LEASE_TIME):
            try:
                if until is not None and self._should_stay_stopped(until, 0):
                    _send("stopped", failure := self._hooks.run("stop"))
                    while not failure and self._should_stay_stopped(until, _WAKE_SECONDS):
                        pass
            finally:
                _send("restarting")
                failure = self._restart()
        with suppress(StorageError):  # the row then expires, and the restart is made again
            self._stop.failed(failure) if failure else self._stop.restarted()
        return _send("restarted", failure)

    def _should_stay_stopped(self, until: float, wait: float) -> bool:
        has_closed = select.select([sys.stdin], [], [], wait)[0]
        return not (has_closed or self._must_end) and time.time() < until

    def _restart(self) -> str | None:
        if not self._hooks.run("restart"):
            return None
        time.sleep(_SECONDS_BEFORE_RETRY)
        return self._hooks.run("restart")

    def _renew(self) -> None:
        if not self._stop.renew():  # we stood still, and another process has restarted them
            self._end()

    def _end(self, *signalled: object) -> None:
        self._must_end = True


def _send(event: Event, error: str | None = None) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{json.dumps([event, error])}\n".encode())


def main() -> None:
    request: Request = pickle.load(sys.stdin.buffer)  # not among the arguments, where others could read its secrets
    with closing(ControlDatabase(request.hooks.control, request.hooks.folder)) as database:
        _Supervisor(request, database).run()
