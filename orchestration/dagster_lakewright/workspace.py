"""A workspace.yaml loads this code location, which is the project that LAKEWRIGHT_PROJECT names."""

import gc
import os
import warnings
from pathlib import Path

import dagster as dg
import yaml

from dagster_lakewright.instance import SETTINGS
from lakewright.errors import ConfigError, StorageError

PROJECT_VARIABLE = "LAKEWRIGHT_PROJECT"
LOCATION_NAME = "lakewright"
WORKSPACE_FILE = "workspace.yaml"

_HEADER = "# lakewright writes this file at every start, so edits are lost.\n"
_WORKSPACE = {"load_from": [{"python_module": {"module_name": __name__, "location_name": LOCATION_NAME}}]}


@dg.definitions
def defs() -> dg.Definitions:
    file = Path(os.environ.get(PROJECT_VARIABLE) or "lakewright.yaml").absolute()
    if not file.exists():
        raise ConfigError(
            f"There is no project file at {file}. Set {PROJECT_VARIABLE} to the path of your lakewright.yaml, "
            "or start one with `lakewright init`."
        )
    # Modules and definitions live as long as the process, and searching them for garbage slows every start.
    gc.disable()
    try:
        return definitions_of(file)
    finally:
        gc.freeze()
        gc.enable()


def definitions_of(file: Path) -> dg.Definitions:
    from dagster_lakewright.definitions import build_definitions

    # Our jobs choose it themselves. This is for backfills, and for assets that are materialized by hand.
    definitions = dg.Definitions.merge(build_definitions(file), dg.Definitions(executor=dg.in_process_executor))
    with warnings.catch_warnings():
        # Dagster warns of a beta argument that it passes to its own sensors.
        warnings.simplefilter("ignore", dg.BetaWarning)
        definitions.get_repository_def()  # which it keeps
    return definitions


def prepare_home(project_file: Path) -> Path:
    """Give the project an instance of its own, and return the folder that serves as its DAGSTER_HOME."""
    home = project_file.parent / ".lakewright" / "dagster"
    try:
        home.mkdir(parents=True, exist_ok=True)
        for name, settings in (("dagster.yaml", SETTINGS), (WORKSPACE_FILE, _WORKSPACE)):
            (home / name).write_text(_HEADER + yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    except OSError as error:
        raise StorageError(f"Dagster keeps its runs in {home}, which cannot be written: {error.strerror}.") from error
    return home
