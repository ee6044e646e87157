"""The check that every table carries: no instant is stuck inflight."""

import textwrap
from dataclasses import dataclass

import dagster as dg

from lakewright.project import Project

CHECK_NAME = "no_stuck_instant"
_MOST_NAMED = 10


@dataclass(frozen=True, slots=True)
class Verdict:
    """Holds no age or time of day, so two verdicts are equal for as long as nothing changes."""

    passed: bool
    description: str


def check_spec(table_key: dg.AssetKey) -> dg.AssetCheckSpec:
    description = "Fails while an instant has been pending for longer than `alerts.stuck_after`."
    return dg.AssetCheckSpec(CHECK_NAME, asset=table_key, description=description)


def inspect_timeline(project: Project, table: str) -> Verdict:
    try:
        stuck = project.stuck_instants(table)
    except Exception as error:  # whatever is wrong with one table, the sweep goes on to the others
        # The UI reads a description as Markdown. Indented, the error stays text.
        return Verdict(False, f"The timeline cannot be read:\n\n{textwrap.indent(str(error), '    ')}")
    if not stuck:
        return Verdict(True, "No instant is stuck.")
    named = ", ".join(f"{instant.requested} ({instant.action}, {instant.state})" for instant in stuck[:_MOST_NAMED])
    more = f" and {len(stuck) - _MOST_NAMED} more" if stuck[_MOST_NAMED:] else ""
    return Verdict(
        False,
        f"Stuck: {named}{more}. If its process is dead, `lakewright rollback {table}` removes a write, "
        f"`lakewright compact {table}` finishes a compaction, and `lakewright clean {table}` a cleaning.",
    )
