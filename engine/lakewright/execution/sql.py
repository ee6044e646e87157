"""This module runs DuckDB as sources need it: in UTC, in order, within a memory limit, and with nothing downloaded."""

import glob
import re
import tempfile
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import duckdb

BATCH_ROWS = 65_536


class Workspace:
    """This holds a database and a scratch folder, each made when first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._opened = ExitStack()

    @cached_property
    def scratch(self) -> Path:
        return Path(self._opened.enter_context(tempfile.TemporaryDirectory(prefix="lakewright-")))

    @cached_property
    def _database(self) -> duckdb.DuckDBPyConnection:
        # Ties go to the later row, and one thread keeps the rows' order through more than several do.
        limits: dict[str, Any] = {"threads": 1, "memory_limit": "1GB", "autoinstall_known_extensions": False}
        database = duckdb.connect(config={**limits, "temp_directory": str(self.scratch / "spill")})
        self._opened.callback(database.close)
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
        self._opened.close()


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
