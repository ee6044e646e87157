"""These functions find each table's hooks, and the restarts that are still owed."""

from datetime import timedelta

from lakewright.clock import Clock
from lakewright.config.location import identity
from lakewright.config.project import ProjectConfig
from lakewright.control.database import ControlDatabase, table_id
from lakewright.control.stops import owed_restarts
from lakewright.project.windows.hooks.commands import Hooks


def hooks_of(project: ProjectConfig, window: str, table: str) -> Hooks | None:
    settings = project.windows[window].outside_writers
    if settings is None or not settings.covers(table):
        return None
    control = project.control.get_secret_value() if project.control else None
    return Hooks(settings, window, table, project.tables[table].location, project.file.parent, control)


def owed_hooks(project: ProjectConfig, database: ControlDatabase, clock: Clock, retry_after: timedelta) -> list[Hooks]:
    """Return the hooks whose restart is owed, and not under way. One that has failed waits for `retry_after`."""
    if not (database.may_exist and any(window.outside_writers for window in project.windows.values())):
        return []
    with database.transaction() as connection:
        found = owed_restarts(connection, now := clock.now())
    due = [e for e in found if e.window in project.windows and e.left_at <= (now - retry_after if e.error else now)]
    names = {table_id(identity(table.location)): name for name, table in project.tables.items()} if due else {}
    ours = (hooks_of(project, each.window, names[each.table_id]) for each in due if each.table_id in names)
    return list(filter(None, ours))
