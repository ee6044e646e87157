"""The Python examples of the README and of the pages on the engine run as they are printed."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/tables.md", "docs/merging.md", "docs/reading.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})


@pytest.mark.parametrize(
    "page", [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
