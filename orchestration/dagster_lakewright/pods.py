"""A deployment sets the size of a run's pod on Kubernetes for each kind of work."""

import os
from typing import Literal

Work = Literal["burst", "constant", "maintenance", "load"]


def pod_tags(work: Work) -> dict[str, str]:
    """Pass on `LAKEWRIGHT_POD_<WORK>`, the JSON that Dagster's Kubernetes launcher reads from a job's tag."""
    config = os.environ.get(f"LAKEWRIGHT_POD_{work.upper()}")
    return {"dagster-k8s/config": config} if config else {}
