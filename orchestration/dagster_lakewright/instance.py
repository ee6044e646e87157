"""A Dagster instance needs these settings in `dagster.yaml`, and its limits count these run tags.

Limits on tags count live runs, so unlike Dagster's pools they have no slot for a killed run to leak.
"""

from typing import Any

# These go in a job's `tags`: a launch by GraphQL drops `run_tags`.
PROJECT_TAG = "lakewright/project"
WORKLOAD_TAG = "lakewright/workload"  # burst, constant or maintenance
JOB_TAG = "lakewright/job"
POOL_TAG = "lakewright/pool"
SERVICE_TAG = "lakewright/service"  # on services outside windows: a window starts on time whatever else runs
BACKFILL_TAG = "dagster/backfill"
DUE_TAG = ".dagster/scheduled_execution_time"


def _for_each_value(tag: str, limit: int) -> dict[str, Any]:
    return {"key": tag, "value": {"applyLimitPerUniqueValue": True}, "limit": limit}


SETTINGS: dict[str, Any] = {
    "telemetry": {"enabled": False},
    "nux": {"enabled": False},
    "run_monitoring": {
        "enabled": True,
        "poll_interval_seconds": 10,
        "start_timeout_seconds": 300,
        "cancel_timeout_seconds": 60,
    },
    "concurrency": {
        "runs": {
            "max_concurrent_runs": -1,  # no limit in common, so that no kind of work starves another
            "tag_concurrency_limits": [
                _for_each_value(JOB_TAG, 1),
                _for_each_value(POOL_TAG, 2),  # a run, and the stand-in for one that never started
                {"key": SERVICE_TAG, "limit": 2},
                {"key": BACKFILL_TAG, "limit": 2},
            ],
        }
    },
    "sensors": {"use_threads": True, "num_workers": 4},
    "retention": {"sensor": {"purge_after_days": 7}},
}
