"""A `Fleet` is a project under its Dagster names. Every asset, job and sensor is built from it."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import dagster as dg

from dagster_lakewright.instance import JOB_TAG, PROJECT_TAG, WORKLOAD_TAG
from dagster_lakewright.translator import LakewrightTranslator
from lakewright.config.location import identity
from lakewright.config.project import INITIAL_LOAD, ProjectConfig
from lakewright.config.values import identifier

Work = Literal["burst", "constant", "maintenance", "load"]


@dataclass(frozen=True)
class Fleet:
    config: ProjectConfig
    specs: Mapping[str, dg.AssetSpec]  # by table

    @classmethod
    def of(cls, config: ProjectConfig, translator: LakewrightTranslator) -> Self:
        return cls(config, {name: translator.get_asset_spec(table) for name, table in config.tables.items()})

    def key(self, table: str) -> dg.AssetKey:
        return self.specs[table].key

    def load_key(self, table: str) -> dg.AssetKey:
        return dg.AssetKey([*self.key(table).path, INITIAL_LOAD])

    @cached_property
    def asset_keys(self) -> set[dg.AssetKey]:
        return {key for table in self.specs for key in (self.key(table), self.load_key(table))}

    @cached_property
    def id(self) -> str:
        """The id tells this project's runs from those of another on the same instance."""
        return hashlib.sha256(identity(self.config.root).encode(errors="surrogateescape")).hexdigest()[:8]

    @cached_property
    def pools(self) -> dict[str, list[str]]:
        """Each pool that has any streaming tables maps to their names."""
        pools: dict[str, list[str]] = {}
        for name, table in self.config.tables.items():
            if table.workload == "constant" and table.sources:
                pools.setdefault(table.pool, []).append(name)
        return pools

    def op_name(self, purpose: str) -> str:
        """Ops share one namespace with the user's, and with the jobs."""
        return f"lakewright__{identifier(purpose)}"

    def job(
        self,
        name: str,
        steps: Callable[[], None],
        description: str,
        work: Work,
        tags: Mapping[str, str] | None = None,
        *,
        one_at_a_time: bool = True,
    ) -> dg.JobDefinition:
        ours = {PROJECT_TAG: self.id, WORKLOAD_TAG: work, **(tags or {})}
        # A deployment sizes the pod of each kind of work, in the JSON that Dagster's Kubernetes launcher reads.
        if pod := os.environ.get(f"LAKEWRIGHT_POD_{work.upper()}"):
            ours["dagster-k8s/config"] = pod
        if one_at_a_time:
            ours[JOB_TAG] = f"{name}@{self.id}"
        # A process per step costs seconds for each table, cannot hold a pause, and lives on when its run is killed.
        return dg.job(name=name, description=description, tags=ours, executor_def=dg.in_process_executor)(steps)
