"""A project has its own Dagster instance, in `.lakewright/dagster` beside the project file."""

from pathlib import Path

import yaml

from dagster_lakewright import workspace
from dagster_lakewright.instance import SETTINGS
from lakewright.errors import StorageError

WORKSPACE_FILE = "workspace.yaml"

_HEADER = "# lakewright writes this file at every start, so edits are lost.\n"
_WORKSPACE = {
    "load_from": [{"python_module": {"module_name": workspace.__name__, "location_name": workspace.LOCATION_NAME}}]
}


def prepare_home(project_file: Path) -> Path:
    """Write the instance's settings, and return the folder that serves as DAGSTER_HOME."""
    home = project_file.parent / ".lakewright" / "dagster"
    try:
        home.mkdir(parents=True, exist_ok=True)
        for name, settings in (("dagster.yaml", SETTINGS), (WORKSPACE_FILE, _WORKSPACE)):
            (home / name).write_text(_HEADER + yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    except OSError as error:
        raise StorageError(f"Dagster keeps its runs in {home}, which cannot be written: {error.strerror}.") from error
    return home
