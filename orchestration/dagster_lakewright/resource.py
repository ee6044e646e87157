"""The resource through which runs and sensors reach the project."""

from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg
from pydantic import Field, PrivateAttr

from lakewright.config.project import ProjectConfig, load_project
from lakewright.errors import LakewrightError
from lakewright.project import Project


class LakewrightResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Opens a lakewright project."""

    # Dagster stores and shows a resource's fields, so this one holds a path and none of the file's settings.
    project_file: str = Field(description="The path of lakewright.yaml.")
    # Each run and each tick has its own copy of the resource, so the file is read once for all its tables.
    _config: ProjectConfig | None = PrivateAttr(default=None)

    @contextmanager
    def open_project(self, run_id: str | None = None) -> Iterator[Project]:
        """Open the project, and turn its errors into failures that Dagster shows with their cause and remedy."""
        try:
            self._config = self._config or load_project(self.project_file)
            with Project(self._config, run_id=run_id) as project:
                yield project
        except LakewrightError as error:
            # Our messages hold no secret. Those of the libraries behind them may, so the chain is cut.
            raise dg.Failure(str(error), metadata={"error": type(error).__name__}) from None
