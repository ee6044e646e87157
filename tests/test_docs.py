"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lakewright.cli.main import app

REPOSITORY = Path(__file__).parents[1]
DOCS = REPOSITORY / "docs"
PAGES = sorted([*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md"), *REPOSITORY.glob("examples/*/README.md")])
GUIDES_THAT_RUN = ["concurrency", "merging", "migrating", "reading", "schemas", "services", "tables"]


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


def code_blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shell(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def lakewright(command):
    program, *arguments = shlex.split(command)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (program, result.exit_code) == ("lakewright", 0), result.output
    return result.stdout


def assert_printed(shown, printed):
    """Each shown line must be among the printed ones, in any order. `...` stands for any text."""
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"^{pattern}$", printed, re.MULTILINE), f"{line!r} is not in:\n{printed}"
    if "..." not in shown:
        assert len(printed.splitlines()) == len(shown.splitlines())


@pytest.mark.parametrize("page", ["README.md", *(f"docs/guides/{name}.md" for name in GUIDES_THAT_RUN)])
def test_examples_run(page, tmp_path, monkeypatch):
    examples = [text for language, text in code_blocks(REPOSITORY / page) if language == "python"]
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, text in code_blocks(DOCS / "getting-started/tutorial.md"):
        if language == "sh":
            monkeypatch.chdir(shell(f"{text}\npwd").strip())
        elif language == "python":
            exec(text, {})
        else:
            for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                command, _, shown = step.partition("\n")
                assert_printed(shown, lakewright(command))
    assert (tmp_path / "shop/lake/orders/.hoodie").is_dir()


def test_the_index_lists_every_page():
    listed = {(DOCS / link).resolve() for link in relative_links(DOCS / "README.md")}
    assert {page.resolve() for page in DOCS.rglob("*.md")} - listed == {(DOCS / "README.md").resolve()}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_files_and_headings(page):
    assert [link for link in relative_links(page) if not leads_somewhere(link, page)] == []


def test_the_names_on_the_architecture_page_exist():
    engine = REPOSITORY / "engine/lakewright"
    names = set(re.findall(r"`([\w./]+)`", prose(DOCS / "architecture.md")))
    paths = {name for name in names if name.endswith(".py")}
    assert paths
    assert [path for path in paths if not (engine / path).exists() and not (REPOSITORY / path).exists()] == []

    source = "\n".join(file.read_text() for file in engine.rglob("*.py"))
    defined = {
        "".join(match) for match in re.findall(r"(?:class|def) (\w+)|^ *(?:self\.)?(\w+) ?[:=]", source, re.MULTILINE)
    }
    defined |= {path.stem for path in [*engine.iterdir(), engine, *REPOSITORY.glob("orchestration/*")]}
    identifiers = {part for name in names - paths if "/" not in name for part in name.split(".")}
    assert identifiers - defined - {"None"} == set()


def test_pages_that_the_code_names_exist():
    patterns = ["engine/**/*.py", "orchestration/**/*.py", "benchmarks/**/*.py", "deploy/*.yaml"]
    texts = [file.read_text() for pattern in patterns for file in REPOSITORY.glob(pattern)]
    named = {path for text in texts for path in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert [path for path in named if not (REPOSITORY / path).exists()] == []
