"""A hook runs as a command of its own. What it is given stays text: nothing passes through a shell."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

from lakewright.config.hooks import Hook, OutsideWriters

_STANDARD_ERROR = 2
_MOST_OUTPUT = 2**15


@dataclass(frozen=True, slots=True)
class Hooks:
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
