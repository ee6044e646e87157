"""Under Hudi's schema-on-read, columns have ids, so they can be renamed, and a dropped name can be used again."""

import json
import re
from typing import Any

from lakewright.execution.lazy import lazy
from lakewright.format import layout, records
from lakewright.schema.evolve import Renames
from lakewright.snapshot.timeline import Timeline
from lakewright.storage.committed import error_context


class ColumnIds:
    """`current` is the schema with ids that the table is read in, or None if its columns go by name."""

    def __init__(self, timeline: Timeline, current: str | None) -> None:
        self._timeline = timeline
        self._current = _schemas(current)[0] if current else None
        self._known: dict[str, Renames] = {}

    def on(self, timeline: Timeline) -> "ColumnIds":
        copy = ColumnIds(timeline, None)
        copy._current = self._current
        return copy

    def renames(self, instant: str) -> Renames:
        """Return what the current columns were called in the files that `instant` wrote."""
        if self._current is None:
            return {}
        if instant not in self._known:
            self._known[instant] = _compare(self._current, self._schema_at(instant) or self._current)
        return self._known[instant]

    def _schema_at(self, instant: str) -> records.Record | None:
        commit = self._timeline.commits.get(instant)
        if commit and (own := self._timeline.metadata(commit).id_schema):
            return _schemas(own)[0]
        # A file from before ids were switched on has the columns that got the first ones.
        earlier = [schema for schema in self._history if schema["version_id"] <= int(instant)]
        return earlier[-1] if earlier else next(iter(self._history), None)

    @lazy
    def _history(self) -> list[records.Record]:
        storage = self._timeline.storage
        saved = (re.fullmatch(r"(\d[^._]*).*\.schemacommit", entry.name) for entry in storage.list(layout.SCHEMAS))
        name = max((match[0] for match in saved if match and self._timeline.is_committed(match[1])), default=None)
        if name is None:
            return []
        with error_context(storage, path := layout.join(layout.SCHEMAS, name)):
            return sorted(_schemas(storage.get(path).decode()), key=lambda schema: schema["version_id"])


def _schemas(text: str) -> list[records.Record]:
    with records.damage_as_value_error():
        parsed = json.loads(text)
        return list(parsed.get("schemas", [parsed]))


def _compare(current: Any, former: Any) -> Renames:
    if not isinstance(current, dict) or not isinstance(former, dict):
        return {}
    if "fields" not in current:
        return _compare(*(kind.get("element") or kind.get("value") for kind in (current, former)))
    by_id = {field["id"]: field for field in former.get("fields", ())}
    renames: dict[str, tuple[str | None, Renames]] = {}
    for field in current["fields"]:
        before = by_id.get(field["id"])
        entry = (before["name"], _compare(field["type"], before["type"])) if before else (None, {})
        if entry != (field["name"], {}) and not field["name"].startswith("_hoodie_"):
            renames[field["name"]] = entry
    return renames
