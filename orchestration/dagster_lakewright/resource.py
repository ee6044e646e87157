"""Runs and sensors reach the project through this resource."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field, PrivateAttr

from dagster_lakewright.reporting import errors_as_failures
from lakewright.config.project import ProjectConfig, load_project
from lakewright.errors import LakewrightError

if TYPE_CHECKING:
    from lakewright.project import Project
    from lakewright.project.windows.run import WindowRun


class LakewrightResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """This resource opens a lakewright project."""

    # Dagster stores and shows a resource's fields, so this one holds a path and none of the file's settings.
    project_file: str = Field(description="The path of lakewright.yaml.")
    # Each run has its own copy of the resource, which its steps share.
    _exit_stack: ExitStack = PrivateAttr(default_factory=ExitStack)
    _project: "Project | None" = PrivateAttr(default=None)
    _window: "WindowRun | None" = PrivateAttr(default=None)

    @contextmanager
    def open_project(self, run_id: str | None = None) -> Iterator["Project"]:
        """Open the project, and turn its errors into failures that Dagster shows with their cause and remedy."""
        from lakewright.project import Project

        try:
            with Project(read_project(self.project_file), run_id=run_id) as project:
                yield project
        except LakewrightError as error:
            # Our messages hold no secret. Those of the libraries behind them may, so the chain is cut.
            raise dg.Failure(str(error), metadata={"error": type(error).__name__}) from None

    def project_of_run(self, run_id: str) -> "Project":
        """Open the project for our own steps. It stays open, and shows the run as alive, until the run ends."""
        from lakewright.project import Project

        if self._project is None:
            with errors_as_failures():
                project = self._exit_stack.enter_context(Project(read_project(self.project_file), run_id=run_id))
                self._exit_stack.enter_context(project.present())
            self._project = project
        return self._project

    def window_of_run(self, run_id: str, name: str, due: datetime | None) -> "WindowRun":
        """The window begins with the run's first step, whichever that is. Its pauses end with the run at the latest."""
        if self._window is None:
            window = self.project_of_run(run_id).window_run(name, due)
            self._exit_stack.enter_context(window.recording())
            self._window = window
        return self._window

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        self._project = self._window = None
        self._exit_stack.close()


def read_project(file: str | os.PathLike[str]) -> ProjectConfig:
    """Parse the file only if it has changed: the sensors ask several times a minute, and it may hold 1,000 tables."""
    path = Path(file).absolute()
    try:
        content = (path / "lakewright.yaml" if path.is_dir() else path).read_bytes()
    except OSError:
        return load_project(path)
    return _parsed(path, content, frozenset(os.environ.items()))


@lru_cache(maxsize=4)
def _parsed(path: Path, content: bytes, environment: frozenset[tuple[str, str]]) -> ProjectConfig:
    return load_project(path)
