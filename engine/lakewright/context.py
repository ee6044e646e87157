"""Bundles what every operation on a table runs with: its storage, clock, executor, policy and caches."""

from dataclasses import dataclass, field

from lakewright.clock import Clock
from lakewright.config.table import TablePolicy
from lakewright.execution.threads import Executor
from lakewright.storage import Storage


@dataclass(frozen=True, slots=True)
class TableContext:
    """A context holds the surroundings of one open table. Its policy has the budgets of memory and file size.

    The caches go with the storage handle, so they stay warm when a table is opened again through the same one.
    A context pickles, so a task can take it to a worker, where its caches start empty.
    """

    storage: Storage
    clock: Clock = field(default_factory=Clock)
    executor: Executor = field(default_factory=Executor)
    policy: TablePolicy = field(default_factory=TablePolicy)
