"""The component serves a Dagster project that keeps its definitions in `defs.yaml` files."""

import dagster as dg
from pydantic import Field

from dagster_lakewright.definitions import build_definitions
from dagster_lakewright.translator import LakewrightTranslator
from lakewright.config.project import TableConfig


class LakewrightProjectComponent(dg.Component, dg.Model, dg.Resolvable):
    """This component defines the tables of a lakewright project, with their ingestion, upkeep, checks and alerts."""

    project: str = Field(description="The path of lakewright.yaml, from the folder of this defs.yaml.")
    key_prefix: list[str] = Field(default_factory=list, description="What goes before each table's name in its key.")
    group_name: str | None = None

    def get_asset_spec(self, table: TableConfig) -> dg.AssetSpec:
        """Override it in a subclass for what the attributes cannot say."""
        spec = LakewrightTranslator().get_asset_spec(table)
        key = spec.key.with_prefix(self.key_prefix)
        return spec.replace_attributes(key=key, group_name=self.group_name or spec.group_name)

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return build_definitions(context.path / self.project, _Translator(self))


class _Translator(LakewrightTranslator):
    def __init__(self, component: LakewrightProjectComponent) -> None:
        self._component = component

    def get_asset_spec(self, table: TableConfig) -> dg.AssetSpec:
        return self._component.get_asset_spec(table)
