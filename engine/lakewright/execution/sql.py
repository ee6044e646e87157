"""Runs DuckDB as sources need it: in UTC, in order, within a memory limit, and with nothing downloaded."""

import atexit
import glob
import re
import tempfile
from functools import cache, cached_property
from pathlib import Path

import duckdb

BATCH_ROWS = 65_536
MEMORY_LIMIT = "1GB"


class Workspace:
    """Holds a database and a scratch folder, each made when first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="lakewright-")

    @property
    def scratch(self) -> Path:
        return Path(self._scratch.name)

    @cached_property
    def _database(self) -> duckdb.DuckDBPyConnection:
        database = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "memory_limit": MEMORY_LIMIT,
                "temp_directory": str(self.scratch / "spill"),
                # Ties go to the later row, and one thread keeps the rows' order through more than several do.
                "threads": 1,
            }
        )
        database.execute("SET GLOBAL TimeZone = 'UTC'")
        return database

    def connect(self) -> duckdb.DuckDBPyConnection:
        """A connection streams one result at a time, so each query takes its own."""
        connection = self._database.cursor()
        connection.execute(
            "SET python_enable_replacements = false; SET enable_progress_bar = false; "
            f"SET file_search_path = {literal(str(self._folder))}"
        )
        return connection

    def close(self) -> None:
        if "_database" in vars(self):
            self._database.close()
        if "_scratch" in vars(self):
            self._scratch.cleanup()


@cache
def shared_workspace() -> Workspace:
    """Opening a database costs more than reading a few messages. No query leaves anything in it, so all share one."""
    workspace = Workspace(Path())
    workspace.connect().close()  # before another thread can see it
    atexit.register(workspace.close)
    return workspace


def stateless_connection() -> duckdb.DuckDBPyConnection:
    """Connect to a database that holds no data and can reach no file. Each query runs on its caller's thread."""
    return _stateless_database().cursor()


@cache
def _stateless_database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, "enable_external_access": False, "temp_directory": ""})


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def path_literal(path: Path) -> str:
    """Quote a path, which DuckDB would otherwise read as a pattern."""
    return literal(glob.escape(str(path)))


def cause(error: Exception | str) -> str:
    """Return DuckDB's message without its advice and its copy of the query. It may still quote a row's value."""
    return " ".join(re.split(r"\n\s*(?:LINE \d+:|Possible (?:fixes|Solution)|file =)", str(error))[0].split())[:400]
