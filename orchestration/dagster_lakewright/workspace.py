"""The code location that a workspace.yaml loads: the project named by LAKEWRIGHT_PROJECT."""

import os
from pathlib import Path

import dagster as dg

from dagster_lakewright.definitions import build_definitions
from lakewright.errors import ConfigError

PROJECT_VARIABLE = "LAKEWRIGHT_PROJECT"
LOCATION_NAME = "lakewright"


@dg.definitions
def defs() -> dg.Definitions:
    file = Path(os.environ.get(PROJECT_VARIABLE) or "lakewright.yaml").absolute()
    if not file.exists():
        raise ConfigError(
            f"There is no project file at {file}. Set {PROJECT_VARIABLE} to the path of your lakewright.yaml, "
            "or start one with `lakewright init`."
        )
    return build_definitions(file)
