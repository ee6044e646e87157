"""A lakewright project as Dagster definitions. This layer only translates: the engine does the work."""

from dagster_lakewright.definitions import build_definitions
from dagster_lakewright.resource import LakewrightResource
from dagster_lakewright.translator import LakewrightTranslator

__all__ = ["LakewrightResource", "LakewrightTranslator", "build_definitions"]
