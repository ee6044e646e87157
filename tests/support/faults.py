"""Storage that misbehaves on cue, and processes that die on cue."""

import multiprocessing
import os
import re
import signal
from pathlib import Path

import lakewright as lw
from lakewright.storage import LocalStorage, Storage


def _intercepted(method):
    def call(self, path, *arguments):
        if self._before:
            self._before(method, path)
        result = getattr(self._storage, method)(path, *arguments)
        if self._after:
            self._after(method, path)
        return result

    return call


class Intercepted(Storage):
    """A table's storage that calls `before(method, path)` ahead of each call, and `after` behind it."""

    def __init__(self, location, before=None, after=None):
        self.root = Path(location)
        self._storage = LocalStorage(self.root)
        self._before, self._after = before, after

    @property
    def location(self):
        return str(self.root)

    def now(self):
        return self._storage.now()

    def table_lock(self, clock, expiry):
        return LocalStorage.table_lock(self, clock, expiry)

    list, get, get_versioned, read_range = map(_intercepted, ("list", "get", "get_versioned", "read_range"))
    create, touch, put_if_absent = map(_intercepted, ("create", "touch", "put_if_absent"))
    replace_if_match, process_lock = map(_intercepted, ("replace_if_match", "process_lock"))
    make_folder, remove_folder = map(_intercepted, ("make_folder", "remove_folder"))
    delete, delete_folder = map(_intercepted, ("delete", "delete_folder"))


def is_commit_point(method, path):
    return method == "put_if_absent" and bool(re.fullmatch(r"\.hoodie/(timeline/.*_.*|\d+\.(?!inflight)[a-z]+)", path))


def is_data_file(method, path):
    return method == "create" and not path.startswith(".hoodie/")


def once(when, action):
    """A hook that runs `action` at the first call for which `when` holds."""
    waiting = [action]

    def hook(method, path):
        if when(method, path) and waiting:
            waiting.pop()()

    return hook


class Killed(BaseException):
    pass


def dying_at(table, when):
    """A handle for which storage is gone for good from the first call for which `when` holds."""
    dead = []

    def before(method, path):
        if dead or when(method, path):
            dead.append(True)
            raise Killed

    return lw.Table.open(Intercepted(table.location, before))


def run_and_kill_before_commit(table, statement):
    """Run `statement` on `table` in another process, which is killed with all its files written."""
    # A fork of a server that has the engine loaded starts far sooner than a new interpreter.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["lakewright.table", "pandas", "pytest"])
    process = processes.Process(target=_die_in, args=(table.location, statement))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def _die_in(location, statement):
    from tests.support.tables import batch, order

    storage = Intercepted(location, once(is_commit_point, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    exec(statement, {"table": lw.Table.open(storage), "batch": batch, "order": order})
