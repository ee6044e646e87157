"""This package turns a project into Dagster definitions. It only translates: the engine does the work.

The engine takes as long to import as Dagster does, so it is imported by runs and ticks, and not by loading.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dagster_lakewright.definitions import LakewrightProjectComponent, build_definitions
    from dagster_lakewright.fleet import LakewrightTranslator
    from dagster_lakewright.resource import LakewrightResource

__all__ = ["LakewrightProjectComponent", "LakewrightResource", "LakewrightTranslator", "build_definitions"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'dagster_lakewright' has no attribute {name!r}")
        return getattr(import_module("dagster_lakewright.definitions"), name)
