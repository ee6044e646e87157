"""This package runs a project file. The command line and Dagster both work through `Project`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lakewright.project.project import Project
    from lakewright.project.runner import SourceFailure

# Imported on first use, so that the processes of a window's hooks start without the engine.
_HOMES = {"Project": "project", "SourceFailure": "runner"}

__all__ = ["Project", "SourceFailure"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
