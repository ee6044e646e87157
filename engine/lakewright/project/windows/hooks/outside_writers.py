"""A window has a supervisor process stop and restart the outside writers, and waits for its answers."""

import json
import pickle
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import wait

from lakewright.clock import Clock
from lakewright.config.location import identity
from lakewright.config.project import ProjectConfig
from lakewright.control.database import ControlDatabase, table_id
from lakewright.control.stops import owed_restarts
from lakewright.errors import BusyError, HookError, RetryableError, StorageError
from lakewright.project.windows.hooks.supervisor import Event, Hooks, Request
from lakewright.text import get_logger

_COMMAND = (sys.executable, "-P", "-c", "from lakewright.project.windows.hooks.supervisor import main; main()")

_log = get_logger(__name__)


class _SupervisorProcess:
    def __init__(self, request: Request) -> None:
        self._request = request
        # In a session of its own, so that what is sent to the window's processes spares it.
        self._process = subprocess.Popen(
            _COMMAND, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self.answers = self._process.stdin, self._process.stdout
        self.events: dict[Event, str | None] = {}
        with suppress(BrokenPipeError):
            self._requests.write(pickle.dumps(request))

    def read_event(self) -> bool:
        """Wait for one event. Return False once the supervisor has ended."""
        if line := self.answers.readline():
            self.events.update([json.loads(line)])
        return bool(line)

    def finish(self) -> str | None:
        """Have the writers restarted, and say why that failed, if it did."""
        self._requests.close()
        with self._process:
            while self.read_event():
                pass
        if self.events.keys() & {"restarted", "busy", "refused"}:
            return self.events.get("restarted") or self.events.get("refused")
        if self._request.stop_until is None:
            return "The process that runs the hooks has died."
        return _SupervisorProcess(replace(self._request, stop_until=None)).finish()


@contextmanager
def stopped(hooks: Hooks, seconds: float, on_step: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Stop the outside writers for the block, at most for `seconds`. Yield a check that raises after that."""
    table = hooks.table

    def verify() -> None:
        if wait([supervisor.answers.fileno()], 0):
            raise RetryableError(
                f"The outside writers of table {table!r} were restarted before the window's work on it was done. "
                "No row is lost. Run the window again."
            )

    on_step("Stopping the outside writers")
    supervisor = _SupervisorProcess(Request(hooks, uuid.uuid4().hex, time.time() + seconds))
    try:
        supervisor.read_event()
        if "busy" in (events := supervisor.events):
            raise BusyError(f"Another process is stopping or restarting the outside writers of table {table!r}.")
        if "refused" in events:
            raise StorageError(events["refused"])
        if cause := events.get("stopped", "The window ended first, or the process that runs the hooks has died."):
            raise HookError(f"The outside writers of table {table!r} were not stopped, so no service was run. {cause}")
        yield verify
    except BaseException:
        # What went wrong first is what the caller must see. The alert tells of the restart.
        if (failure := supervisor.finish()) and "refused" not in supervisor.events:
            _log.warning("%s", _not_restarted(table, failure))
        raise
    if failure := supervisor.finish():
        raise _not_restarted(table, failure)
    on_step("Restarted the outside writers")


def restart(hooks: Hooks) -> bool:
    """Make the restart that is owed. Return False if none is, or if another process is at it."""
    supervisor = _SupervisorProcess(Request(hooks, uuid.uuid4().hex, None))
    if failure := supervisor.finish():
        raise _not_restarted(hooks.table, failure)
    return "restarted" in supervisor.events


def _not_restarted(table: str, cause: str) -> HookError:
    return HookError(
        f"The outside writers of table {table!r} may still be stopped. {cause} "
        f"Fix that, then run `lakewright resume {table}`."
    )


def hooks_of(project: ProjectConfig, window: str, table: str) -> Hooks | None:
    settings = project.windows[window].outside_writers
    if settings is None or not settings.covers(table):
        return None
    control = project.control.get_secret_value() if project.control else None
    return Hooks(settings, window, table, project.tables[table].location, project.file.parent, control)


def owed_hooks(project: ProjectConfig, database: ControlDatabase, clock: Clock, retry_after: timedelta) -> list[Hooks]:
    """Return the hooks whose restart is owed, and not under way. One that has failed waits for `retry_after`."""
    if not (database.may_exist and any(window.outside_writers for window in project.windows.values())):
        return []
    with database.transaction() as connection:
        found = owed_restarts(connection, now := clock.now())
    due = [e for e in found if e.window in project.windows and e.left_at <= (now - retry_after if e.error else now)]
    names = {table_id(identity(table.location)): name for name, table in project.tables.items()} if due else {}
    ours = (hooks_of(project, each.window, names[each.table_id]) for each in due if each.table_id in names)
    return list(filter(None, ours))
