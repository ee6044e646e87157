"""A project's own Dagster instance, in `.lakewright/dagster` beside the project file."""

from pathlib import Path

import yaml

from dagster_lakewright import workspace
from dagster_lakewright.assets import BACKFILL_TAG
from dagster_lakewright.jobs import JOB_TAG
from dagster_lakewright.local.launcher import LocalRunLauncher
from lakewright.errors import StorageError

WORKSPACE_FILE = "workspace.yaml"

_HEADER = "# lakewright writes this file at every start, so edits are lost.\n"
_INSTANCE = {
    "telemetry": {"enabled": False},
    "nux": {"enabled": False},
    "run_launcher": {"module": LocalRunLauncher.__module__, "class": LocalRunLauncher.__name__},
    "run_monitoring": {
        "enabled": True,
        "poll_interval_seconds": 10,
        "start_timeout_seconds": 120,
        "cancel_timeout_seconds": 60,
    },
    # Limits on tags count live runs, so unlike pools they have no slot for a killed run to leak.
    "concurrency": {
        "runs": {
            "max_concurrent_runs": -1,  # no limit in common, so that loads never starve a window
            "tag_concurrency_limits": [
                {"key": tag, "value": {"applyLimitPerUniqueValue": True}, "limit": 1} for tag in (JOB_TAG, BACKFILL_TAG)
            ],
        }
    },
    "sensors": {"use_threads": True, "num_workers": 2},
    "retention": {"sensor": {"purge_after_days": 7}},
}
_WORKSPACE = {
    "load_from": [{"python_module": {"module_name": workspace.__name__, "location_name": workspace.LOCATION_NAME}}]
}


def prepare_home(project_file: Path) -> Path:
    """Write the instance's settings, and return the folder that serves as DAGSTER_HOME."""
    home = project_file.parent / ".lakewright" / "dagster"
    try:
        home.mkdir(parents=True, exist_ok=True)
        for name, settings in (("dagster.yaml", _INSTANCE), (WORKSPACE_FILE, _WORKSPACE)):
            (home / name).write_text(_HEADER + yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    except OSError as error:
        raise StorageError(f"Dagster keeps its runs in {home}, which cannot be written: {error.strerror}.") from error
    return home
