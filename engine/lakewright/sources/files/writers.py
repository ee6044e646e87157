"""This module tells whether some process still has a file open for writing."""

import os
import signal
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

# These refuse a lease on any file that their server has not delegated, whether it has a writer or not.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb")


class Writers:
    """The system's processes are listed at most once, so make one of these for each listing of files."""

    def have_open(self, path: Path) -> bool:
        is_refused = _is_lease_refused(path)
        if is_refused is None or (is_refused and self._is_remote(path)):
            return str(path.resolve()) in self._open_paths
        return is_refused

    @cached_property
    def _open_paths(self) -> set[str]:
        """Only the processes that this user may inspect are seen, and only Linux tells a reader from a writer."""
        paths = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_ours = process.pid == os.getpid()
                paths |= {f.path for f in process.open_files() if getattr(f, "mode", "r" if is_ours else "w") != "r"}
        return paths

    def _is_remote(self, path: Path) -> bool:
        mounts = (each for each in psutil.disk_partitions(all=True) if each.fstype.startswith(_NETWORK_FILE_SYSTEMS))
        return any(path.resolve().is_relative_to(each.mountpoint) for each in mounts)


def _is_lease_refused(path: Path) -> bool | None:
    """Linux refuses a read lease on a file that has a writer, in any container. Only the file's owner may ask."""
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        with path.open("rb", buffering=0) as file:
            # A writer that comes before the file is closed sends a signal, and the default one would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False
