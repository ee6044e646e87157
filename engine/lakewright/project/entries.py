"""Tables' entries as YAML, and adding them to a project file with its comments and layout left as they are."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lakewright.adoption.entry import Entry
from lakewright.config.document import read_document
from lakewright.errors import ConfigError
from lakewright.project.atomic import atomic_write

_TABLES = re.compile(r"^tables:(?P<empty> *\{ *\})? *(#.*)?\r?\n(?=(?: *(?:#.*)?\r?\n)*(?P<indent> *))", re.MULTILINE)


def as_yaml(document: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(document), sort_keys=False, allow_unicode=True, width=1000)


def with_retentions(entries: Sequence[Entry], cleaning: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tables' settings by name. Each has its job's retention, unless the project's `cleaning` has that."""
    return {
        entry.name: entry.settings | ({} if entry.cleaning.items() <= cleaning.items() else entry.cleaning)
        for entry in entries
    }


def as_project(entries: Sequence[Entry]) -> str:
    """Return a project file of these tables. Its `cleaning` has their retention, if they all have the same."""
    cleaning = entries[0].cleaning if all(entry.cleaning == entries[0].cleaning for entry in entries) else {}
    return as_yaml({**({"cleaning": cleaning} if cleaning else {}), "tables": with_retentions(entries, cleaning)})


def add_tables(file: Path, entries: Sequence[Entry]) -> None:
    """Add tables, and change nothing that the file's other tables follow."""
    if not file.exists():
        with atomic_write(file) as sink:
            sink.write(as_project(entries).encode())
        return
    document = read_document(file)
    tables = with_retentions(entries, document.get("cleaning") or {})
    present = document.get("tables") or {}
    for name in tables:
        if present.get(name, tables[name]) != tables[name]:
            raise ConfigError(f"{file} has another entry for the table {name!r}. Remove it, or change it by hand.")
    if added := {name: settings for name, settings in tables.items() if name not in present}:
        text = _with_entries(file.read_bytes().decode(errors="replace"), added)
        if not _only_adds(text, file.read_bytes(), added):
            raise ConfigError(f"We cannot add to the `tables` of {file} as it is laid out. Paste the entry in by hand.")
        with atomic_write(file) as sink:
            sink.write(text.encode())


def _with_entries(text: str, tables: Mapping[str, Any]) -> str:
    line_end = "\r\n" if "\r\n" in text else "\n"
    text = text.rstrip("\r\n") + line_end
    if not (found := _TABLES.search(text.replace("\ufeff", "\n"))):
        return f"{text}tables:{line_end}" + textwrap.indent(as_yaml(tables), "  ").replace("\n", line_end)
    head = text[: found.end()] if not found["empty"] else text[: found.start("empty")] + line_end
    entries = textwrap.indent(as_yaml(tables), found["indent"] or "  ").replace("\n", line_end)
    return head + entries + text[found.end() :]


def _only_adds(new: str, old: bytes, added: Mapping[str, Any]) -> bool:
    with suppress(yaml.YAMLError):
        before = yaml.safe_load(old)
        return bool(yaml.safe_load(new) == before | {"tables": {**(before.get("tables") or {}), **added}})
    return False
