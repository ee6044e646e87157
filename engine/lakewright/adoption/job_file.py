"""A job's options come from a properties file, `spark-defaults.conf`, or Hudi Streamer's command line.

Files are UTF-8, as Hudi reads them. No message here quotes a line, which may hold a password.
"""

import re
import shlex
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import javaproperties

from lakewright.adoption import hudi
from lakewright.errors import ConfigError

MAX_BYTES = 2**20
MAX_FILES = 64

_OPTION_OF_ARGUMENT = {
    "--target-base-path": "hoodie.base.path",
    "--target-table": "hoodie.table.name",
    "--table-type": hudi.TABLE_TYPE,
    "--source-ordering-field": hudi.ORDERING,
    "--source-ordering-fields": hudi.ORDERING,
    "--payload-class": hudi.PAYLOAD,
    "--merge-mode": hudi.MERGE_MODE,
    "--record-merge-mode": hudi.MERGE_MODE,
    "--op": "hoodie.datasource.write.operation",
    "--enable-sync": "hoodie.datasource.meta.sync.enable",
    "--enable-hive-sync": "hoodie.datasource.meta.sync.enable",
    "--sync-tool-classes": "hoodie.meta.sync.client.tool.class",
}
_COMMAND = re.compile(r"\s*(--[a-z]|\S*spark-submit\s)")
_LOGICAL_LINE = re.compile(r"[ \t]*[#!].*|(?:\\.|\\\n|[^\\\n])+")
_INGESTION = "hoodie.streamer.ingestion."


def read_job(file: Path) -> dict[str, str]:
    """Read one job's options. Later lines win, and a command line's own options win over its `--props` file's."""
    options = hudi.by_present_name(dict(_read_options(file, (), count(1))))
    if not any(name.startswith(("hoodie.", "--")) for name in options):
        raise ConfigError(
            f"{file} holds no option of Hudi's. Give a file of `hoodie.name=value` lines, or Hudi Streamer's command."
        )
    return options


def read_jobs(file: Path) -> list[dict[str, str]]:
    """Read the options of each table. The multi-table Hudi Streamer lays a file for each over the common one."""
    common = read_job(file)
    shared = {name: value for name, value in common.items() if not name.startswith(_INGESTION)}
    jobs = []
    for table in filter(None, map(str.strip, common.get(f"{_INGESTION}tablesToBeIngested", "").split(","))):
        database, _, name = table.rpartition(".")
        database = database or "default"
        path = common.get(f"{_INGESTION}{database}.{name}.configFile", f"{database}_{name}_config.properties")
        job = shared | {"hoodie.table.name": name} | read_job(_resolve_include(file, path))
        prefix = job.pop("--base-path-prefix", None)
        if location := job.pop(f"{_INGESTION}targetBasePath", prefix and f"{prefix.rstrip('/')}/{database}/{name}"):
            job["hoodie.base.path"] = location
        jobs.append(job)
    return jobs or [common]


def _read_options(file: Path, includers: tuple[Path, ...], files_read: Iterator[int]) -> Iterator[tuple[str, str]]:
    if file.resolve() in includers or next(files_read) > MAX_FILES:
        raise ConfigError(f"{file} includes itself, or is among over {MAX_FILES} included files. Take it out.")
    for line in _LOGICAL_LINE.findall(_read_text(file, includers)):
        for name, value in _parse_arguments(line, file) if _COMMAND.match(line) else _parse_properties(line):
            if name in ("include", "--props"):
                included = _resolve_include(file, value.strip())
                yield from _read_options(included, (*includers, file.resolve()), files_read)
            else:
                yield name, value


def _read_text(file: Path, includers: tuple[Path, ...]) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = f"{includers[-1]} names it: copy it there" if includers else "Check the path"
        raise ConfigError(f"{file} cannot be read: {error.strerror}. {remedy}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not text in UTF-8. Save it as UTF-8.") from None
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{file} is larger than {MAX_BYTES // 2**20} MiB, so it is no file of options.")
    if "\0" in text:
        raise ConfigError(f"{file} is not text. Save it as UTF-8.")
    # A space after a backslash would otherwise keep a line from being continued.
    return "".join(line.rstrip(" \t") + "\n" for line in text.split("\n"))


def _resolve_include(file: Path, named: str) -> Path:
    """Find a file that the job names by its place on the cluster. A copy in the folder of `file` stands in for it."""
    path = file.parent / re.sub(r"^file:(//)?", "", named.replace("\0", ""))
    return path if "://" not in named.removeprefix("file://") and path.is_file() else file.parent / path.name


def _parse_properties(line: str) -> list[tuple[str, str]]:
    # Hudi Streamer knows no escapes, so its files may hold a lone `\u`.
    line = re.sub(r"\\(\\|u(?![0-9a-fA-F]{4}))", lambda match: "\\\\" + match[1].strip("\\"), line)
    return list(javaproperties.loads(line).items())


def _parse_arguments(line: str, file: Path) -> list[tuple[str, str]]:
    try:
        words = shlex.split(line.replace("\\\n", " "), comments=True)
    except ValueError:
        raise ConfigError(f"{file}: a quote in its command line is not closed. Close it.") from None
    found = []
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            value = value if equals else "true" if following.startswith("--") else following
            if name in ("--hoodie-conf", "--conf"):
                name, _, value = value.partition("=")
            found.append((_OPTION_OF_ARGUMENT.get(name, name), value))
    return sorted(found, key=lambda pair: pair[0] != "--props")
