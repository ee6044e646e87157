"""The supervisor process stops a table's outside writers, and restarts them once its standard input closes.

That happens however the window's process ends, a kill included. The supervisor also restarts them when the window's
time is up, or when it is terminated itself. It answers with a line of JSON after each hook.
"""

import json
import os
import pickle
import select
import signal
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Literal

from lakewright.clock import Clock
from lakewright.config.location import identity
from lakewright.control.database import ControlDatabase
from lakewright.control.heartbeat import LEASE_TIME, heartbeat
from lakewright.control.stops import WriterStop
from lakewright.errors import LakewrightError, StorageError
from lakewright.project.windows.hooks.commands import Hooks

Event = Literal["refused", "busy", "stopped", "restarting", "restarted"]

_WAKE_SECONDS = 0.1
_SECONDS_BEFORE_RESTARTS = (0, 1)


@dataclass(frozen=True, slots=True)
class Request:
    """With no `stop_until`, a time of the system's clock, only make the restart that is owed."""

    hooks: Hooks
    token: str
    stop_until: float | None


class _Supervisor:
    def __init__(self, request: Request, database: ControlDatabase) -> None:
        hooks = request.hooks
        self._request, self._hooks = request, hooks
        self._stop = WriterStop(database, identity(hooks.location), hooks.window, request.token, Clock())
        self._must_end = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._end)

    def run(self) -> None:
        until = self._request.stop_until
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
        for seconds in _SECONDS_BEFORE_RESTARTS:
            time.sleep(seconds)
            if not (failure := self._hooks.run("restart")):
                break
        return failure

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
