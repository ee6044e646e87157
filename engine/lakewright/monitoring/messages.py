"""A message tells of one alert, or of all those of one kind that started, or cleared, together."""

import os
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple
from urllib.parse import quote

from lakewright.config.alerts import AlertsConfig
from lakewright.monitoring.status import NOTICES, TITLES, Alert
from lakewright.text import counted, printable

UI_VARIABLE = "LAKEWRIGHT_UI_URL"

_MAX_DETAILED = 5
_MAX_NAMED = 200
# Chat services page whoever a text mentions, even in plain text.
_MENTION = re.compile(r"(?<![\w.])@(?=\S)")


class Message(NamedTuple):
    """A message's title and body are plain text."""

    title: str
    body: str
    tone: Literal["info", "success", "warning", "failure"]


def run_link(config: AlertsConfig, run_id: str) -> str:
    ui = config.ui_url or os.environ.get(UI_VARIABLE) or "http://127.0.0.1:3000"
    return f"{ui.rstrip('/')}/runs/{quote(run_id, safe='')}"


def compose(alerts: Sequence[Alert], cleared: bool, config: AlertsConfig) -> Message:
    kind, names = alerts[0].kind, list(dict.fromkeys(map(_name, alerts)))
    about = names[0] if len(names) == 1 else counted(len(names), "table" if all(a.table for a in alerts) else "alert")
    parts = [_details(alert, cleared, config) for alert in alerts[:_MAX_DETAILED]]
    if rest := alerts[_MAX_DETAILED:]:
        named = [f"{_name(each)} ({each.instant})" if each.instant else _name(each) for each in rest[:_MAX_NAMED]]
        unnamed = f" and {len(rest) - _MAX_NAMED:,} others" if rest[_MAX_NAMED:] else ""
        parts.append(f"Likewise: {', '.join(named)}{unnamed}.")
    if not cleared:
        parts.append(f"Runbook: docs/guides/runbook.md#{kind}")
    return Message(
        f"{'Cleared' if cleared else 'Alert'}: {TITLES[kind]}, {about}",
        _MENTION.sub("@\u200b", "\n\n".join(parts)),
        "success" if cleared else "warning" if kind in NOTICES else "failure",
    )


def _name(alert: Alert) -> str:
    return printable(alert.table or alert.subject)


def _details(alert: Alert, cleared: bool, config: AlertsConfig) -> str:
    kind, _, name = alert.subject.partition(" ")
    lines = {
        kind.capitalize(): name,
        "Table": alert.table,
        "Instant": alert.instant or ("none" if alert.table else None),
        "Was" if cleared else "Cause": alert.cause,
        "Remedy": None if cleared else alert.remedy,
        "Since": f"{alert.started_at:%Y-%m-%d %H:%M:%S} UTC",
        "Run": run_link(config, alert.run_id) if alert.run_id else "none in Dagster",
    }
    return "\n".join(f"{label}: {printable(text)}" for label, text in lines.items() if text)
