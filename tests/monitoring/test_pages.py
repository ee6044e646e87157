import re
from pathlib import Path
from typing import get_args

from lakewright.config.alerts import CHECKS, AlertsConfig
from lakewright.monitoring.status import FIGURES, TITLES, AlertKind

GUIDES = Path(__file__).parents[2] / "docs/guides"


def test_the_runbook_has_an_entry_for_each_alert():
    kinds = [kind for literal in get_args(AlertKind) for kind in get_args(literal)]
    assert re.findall(r"^## (.*)", (GUIDES / "runbook.md").read_text(), re.MULTILINE) == kinds == list(TITLES)


def test_every_check_setting_and_figure_is_documented():
    names = [*CHECKS, *AlertsConfig.model_fields, *(f"table_{figure}" for figure in FIGURES)]
    page = (GUIDES / "monitoring.md").read_text()
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []
