"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
DOCS = REPOSITORY / "docs"
PAGES = sorted([*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md"), *REPOSITORY.glob("examples/*/README.md")])


def page_id(page):
    return str(page.relative_to(REPOSITORY))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/guides/{name}.md" for name in ["tables", "merging", "reading", "services"])]
)
def test_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_files_and_headings(page):
    assert [link for link in relative_links(page) if not leads_somewhere(link, page)] == []


def test_pages_that_the_code_names_exist():
    patterns = ["engine/**/*.py", "orchestration/**/*.py", "benchmarks/**/*.py", "deploy/*.yaml"]
    texts = [file.read_text() for pattern in patterns for file in REPOSITORY.glob(pattern)]
    named = {path for text in texts for path in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert [path for path in named if not (REPOSITORY / path).exists()] == []
