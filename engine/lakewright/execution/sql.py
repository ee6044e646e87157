"""DuckDB as sources use it: in UTC, in order, within a memory limit, and with nothing downloaded."""

import glob
import re
import tempfile
from functools import cached_property
from pathlib import Path

import duckdb

BATCH_ROWS = 65_536
MEMORY_LIMIT = "1GB"


class Workspace:
    """A database and a scratch folder, each made when first needed."""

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


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def path_literal(path: Path) -> str:
    """DuckDB reads any path as a pattern."""
    return literal(glob.escape(str(path)))


def cause(error: Exception | str) -> str:
    """DuckDB's message, without its advice on its own options or its copy of the query, which may hold a secret."""
    return " ".join(re.split(r"\n\s*(?:LINE \d+:|Possible (?:fixes|Solution)|file =)", str(error))[0].split())[:400]
