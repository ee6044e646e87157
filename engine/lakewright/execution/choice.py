"""This module turns the `executor` that a user gives into the one that runs the tasks."""

from collections.abc import Mapping

from lakewright.config.executor import ExecutorConfig
from lakewright.config.table import validated
from lakewright.errors import ConfigError
from lakewright.execution.threads import Executor

GivenExecutor = Mapping[str, object] | ExecutorConfig | Executor | None


def executor_of(given: GivenExecutor) -> Executor:
    if given is None or isinstance(given, Executor):
        return given or Executor()
    if isinstance(given, Mapping):
        given = validated(ExecutorConfig, **{str(name): value for name, value in given.items()})
    if not isinstance(given, ExecutorConfig):
        raise ConfigError('executor: give a scheduler\'s address, as in {"dask": "tcp://scheduler:8786"}.')
    from lakewright.execution.dask import DaskCluster

    return Executor(cluster=DaskCluster(given))
