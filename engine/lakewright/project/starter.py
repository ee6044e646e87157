"""`lakewright init` starts this project: one table, with files to try it on."""

import os
from pathlib import Path

from lakewright.config.json_schema import schema_text
from lakewright.errors import ConfigError
from lakewright.project.atomic import write_if_missing

_PROJECT = """\
# yaml-language-server: $schema=./lakewright.schema.json
# Relative paths start at this file's folder. ${NAME} is filled in from the environment.
root: ./lake                       # a table lives at ROOT/NAME unless it has a `path`
defaults: {type: merge_on_read}    # or copy_on_write: slower writes, and no compaction needed

tables:
  example:                         # replace it with your own tables, then delete ./example
    key: order_id                  # one column or a list
    ordering: seq                  # of two rows with one key, the greater value wins
    partition_by: region
    delete_marker: deleted         # a boolean column: true deletes the row's key
    columns: {amount: "decimal(10, 2)"}    # the other columns' types are inferred
    initial_load:
      files: example/export.csv
    sources:                       # each new file is taken once
      drops: {files: example/changes/*.jsonl}

ingestion: {cron: "0 * * * *"}

windows:                           # pause a table's writers, run the services, resume
  nightly: {cron: "0 0 * * *", timezone: UTC, duration: 4h, services: [compact, auto]}

cleaning: {cron: "0 23 * * *", retain: 24h}

alerts:
  stuck_after: 30m
  notify: []                       # Apprise URLs, or webhooks: ["${ALERT_URL}"]
"""

_EXPORT = """\
order_id,seq,region,status,amount,deleted
ord-1,1,eu,created,19.90,false
ord-2,1,us,created,5.00,false
ord-3,1,eu,created,120.50,false
"""

_CHANGES = """\
{"order_id": "ord-1", "seq": 3, "region": "eu", "status": "shipped", "amount": 19.90, "deleted": false}
{"order_id": "ord-1", "seq": 2, "region": "eu", "status": "paid", "amount": 19.90, "deleted": false}
{"order_id": "ord-2", "seq": 2, "region": "us", "status": "cancelled", "amount": 5.00, "deleted": true}
{"order_id": "ord-4", "seq": 1, "region": "us", "status": "created", "amount": 42.00, "deleted": false}
"""


def write_starter_project(folder: Path) -> Path:
    """Return the new project file. If it exists already, or a file of the user's is in the way, write nothing."""
    project_file = folder / "lakewright.yaml"
    examples = {folder / "example" / "export.csv": _EXPORT, folder / "example" / "changes" / "0001.jsonl": _CHANGES}
    # An example that is as we would write it is left from an interrupted attempt.
    changed = (path for path, text in examples.items() if not (path.is_file() and path.read_bytes() == text.encode()))
    if taken := next(filter(os.path.lexists, (project_file, *changed)), None):
        raise ConfigError(f"{taken} exists already, so nothing was written. Start the project in another folder.")
    # The project file comes last, so that it is there only if the rest is.
    for path, text in {folder / "lakewright.schema.json": schema_text(), **examples, project_file: _PROJECT}.items():
        write_if_missing(path, text.encode())
    return project_file
