"""Hudi groups base files and log files by their names, so only this module builds or splits one."""

import re
from dataclasses import dataclass
from typing import Self
from uuid import UUID

_BASE = re.compile(r"(?P<file_id>[^._][^_]*)_(?P<token>[^_]+)_(?P<instant>\d+)\.(?P<format>parquet|orc|hfile|lance)")
_LOG = re.compile(r"\.(?P<file_id>[^._][^_]*)_(?P<instant>\d+)\.log\.(?P<version>\d+)(?:_(?P<token>\d+-\d+-\d+))?")
_TIMED_TOKEN = re.compile(r"\d+-(\d{8})-(\d{9})")
_RUN_TOKEN = re.compile(r"\d+-0-(?:1\d|20)\d{8}")


def file_id(unique: UUID, number: int) -> str:
    return f"{unique}-{number}"


def bucket_of(file_id: str) -> int:
    return int(file_id[:8])


def write_token(attempt: int) -> str:
    """Hudi skips a log silently unless its token is three integers."""
    return f"{attempt}-0-0"


def run_token(attempt: int, run: int) -> str:
    """Return the token of one run of a task. `run` has 30 bits, so the last number fits an int and no Spark job's."""
    return f"{attempt}-0-{10**9 + run}"


def timed_token(instant: str) -> str:
    """Return the token of a log that is named after its slice. It keeps two writers' logs apart, and in order."""
    return f"0-{instant[:8]}-{instant[8:]}"


@dataclass(frozen=True, slots=True)
class DataFileName:
    """A base file has no `log_version`."""

    file_id: str
    instant: str
    log_version: int | None = None
    token: str = write_token(0)
    base_format: str = "parquet"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        """Return None for anything else that a partition holds."""
        if match := _BASE.fullmatch(name):
            return cls(match["file_id"], match["instant"], None, match["token"], match["format"])
        if match := _LOG.fullmatch(name):
            return cls(match["file_id"], match["instant"], int(match["version"]), match["token"] or "")
        return None

    @property
    def commit(self) -> str:
        """Return the time of the instant that wrote it. Another engine's log of version 6 gives its slice's."""
        timed = len(self.token) > len("0-yyyyMMdd") and _TIMED_TOKEN.fullmatch(self.token)
        return timed[1] + timed[2] if timed else self.instant

    @property
    def attempt(self) -> int:
        """Return which attempt of ours wrote it. Another engine's counts as the first."""
        number = self.token.partition("-")[0] if self.is_task_output else self.token.removesuffix("-0-0")
        return int(number) if number.isdigit() else 0

    @property
    def is_task_output(self) -> bool:
        return len(self.token) >= len("0-0-1000000000") and _RUN_TOKEN.fullmatch(self.token) is not None

    def __str__(self) -> str:
        if self.log_version is None:
            return f"{self.file_id}_{self.token}_{self.instant}.{self.base_format}"
        return f".{self.file_id}_{self.instant}.log.{self.log_version}_{self.token}"
