"""A run launcher that notices a dead run.

After a crash of the machine, Dagster's own leaves runs STARTED for ever, and later runs queue behind them.
"""

import dagster as dg
import psutil
from dagster._core.launcher import CheckRunHealthResult, WorkerStatus


class LocalRunLauncher(dg.DefaultRunLauncher):
    """Tells run monitoring whether the process that started a run is alive. All runs must be on this machine."""

    @property
    def supports_check_run_worker_health(self) -> bool:
        return True

    def check_run_worker_health(self, run: dg.DagsterRun) -> CheckRunHealthResult:
        starts = self._instance.all_logs(run.run_id, of_type=dg.DagsterEventType.RUN_START)
        if all(_is_alive(start.get_dagster_event().pid, start.timestamp) for start in starts):
            return CheckRunHealthResult(WorkerStatus.RUNNING)
        return CheckRunHealthResult(WorkerStatus.NOT_FOUND, "the run's process is gone")


def _is_alive(pid: int | None, started_run_at: float) -> bool:
    try:
        process = psutil.Process(pid)
        # Ids are reused: a process younger than the run is someone else. Start times are good to a second or so.
        return process.create_time() < started_run_at + 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
