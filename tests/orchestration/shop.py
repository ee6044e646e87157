"""A small project of two tables, and the things that tests do to it."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import yaml

from dagster_lakewright.workspace import definitions_of
from lakewright.project import Project

# 29 February: a schedule that stays out of the tests' way.
RARELY = "0 0 29 2 *"
DEFAULTS = {"type": "merge_on_read", "key": "id", "ordering": "seq"}


def job_of(project_file, name):
    return definitions_of(Path(project_file)).resolve_job_def(name)


class Shop:
    def __init__(self, folder, tables=("orders", "customers"), **settings):
        self.folder = folder
        self.file = folder / "lakewright.yaml"
        self._settings = {
            "defaults": DEFAULTS,
            "tables": {
                name: {
                    "initial_load": {"files": f"exports/{name}/*.csv"},
                    "sources": {"drops": {"files": f"changes/{name}/*.csv"}},
                }
                for name in tables
            },
            "ingestion": {"cron": RARELY},
            "windows": {"nightly": {"cron": RARELY, "services": ["compact"]}},
            "clustering": {"cron": RARELY},
            "cleaning": {"cron": RARELY, "retain_commits": 1},
        }
        self.configure(**settings)

    def configure(self, **settings):
        self._settings.update(settings)
        for table in self._settings["tables"].values():
            for source in table.get("sources", {}).values():
                if "files" in source:
                    (self.folder / source["files"]).parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(yaml.safe_dump(self._settings, sort_keys=False))

    def export(self, table, name, *rows):
        return self._write(self.folder / "exports" / table / name, rows)

    def change(self, table, name, *rows):
        return self._write(self.folder / "changes" / table / name, rows)

    def load(self, table):
        with Project.open(self.file) as project:
            list(project.load(table))

    def ingest(self, table):
        with Project.open(self.file) as project:
            list(project.ingest(table))

    def rows(self, table, view="snapshot"):
        with Project.open(self.file) as project:
            rows = project.table(table).scan(view=view).to_arrow().to_pylist()
        return sorted((row["id"], row["seq"], row["status"]) for row in rows)

    def instants(self, table):
        with Project.open(self.file) as project:
            return [instant.requested for instant in project.table(table).history()]

    def paused_by(self, table):
        with Project.open(self.file) as project:
            return project.paused_by(table)

    def alerts(self):
        with Project.open(self.file) as project:
            return project.monitor.alerts()

    def refuse_writes(self, table):
        """Put a folder where the table's lock belongs, which stops root too."""
        lock = self.folder / "lake" / table / ".hoodie" / "lakewright" / "locks" / "table"
        lock.unlink(missing_ok=True)
        lock.mkdir()

    def plant_inflight(self, table):
        """Leave what a writer that died two hours ago leaves. Returns its instant."""
        died = datetime.now(UTC) - timedelta(hours=2)
        instant = died.strftime("%Y%m%d%H%M%S000")
        for state in ("requested", "inflight"):
            path = self.folder / "lake" / table / ".hoodie" / "timeline" / f"{instant}.deltacommit.{state}"
            path.touch()
            os.utime(path, (died.timestamp(), died.timestamp()))
        return instant

    def damage_logs(self, table):
        """Make the table's compaction fail. Returns the function that repairs it."""
        logs = {path: path.read_bytes() for path in (self.folder / "lake" / table).rglob(".*.log.*")}
        assert logs
        for path, content in logs.items():
            path.write_bytes(b"\xff" * len(content))
        return lambda: [path.write_bytes(content) for path, content in logs.items()]

    def _write(self, path, rows):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("id,seq,status\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
        return path
