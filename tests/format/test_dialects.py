"""What differs between table versions has one home: the dialect."""

import ast
from pathlib import Path

import pytest

from lakewright.config.readers import VERSIONS
from lakewright.format.dialects import DIALECTS
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant

ROOT = Path(__file__).parents[2]
MAY_KNOW_VERSIONS = [ROOT / "engine/lakewright" / package for package in ("format", "snapshot", "config")]
EARLIER, REQUESTED, COMPLETED = "20260101000000000", "20260102030405006", "20260102030409000"


def version_branches(source):
    """The lines that compare a version with a number, match on one, or name an older dialect's class."""

    def is_version(node):
        return getattr(node, "attr", getattr(node, "id", "")).lstrip("_") in ("version", "table_version")

    def has_a_version_number(node):
        return any(isinstance(each, ast.Constant) and each.value in range(5, 11) for each in ast.walk(node))

    for node in ast.walk(ast.parse(source)):
        compared = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        if (
            (any(map(is_version, compared)) and any(map(has_a_version_number, compared)))
            or (isinstance(node, ast.Match) and is_version(node.subject))
            or (isinstance(node, ast.ImportFrom) and "dialects.version" in (node.module or ""))
        ):
            yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "timeline.version < 8",
        "9 <= self._version",
        "version in (6, 8)",
        "match contract.version:\n case 6: pass",
        "from lakewright.format.dialects.version6 import Version6",
    ],
)
def test_a_version_branch_is_recognised(source):
    assert list(version_branches(source)) == [1]


def test_at_most_five_version_branches_lie_outside_format_snapshot_and_config():
    files = [file for folder in ("engine", "orchestration") for file in (ROOT / folder).rglob("*.py")]
    found = [
        f"{file.relative_to(ROOT)}:{line}"
        for file in files
        if not any(map(file.is_relative_to, MAY_KNOW_VERSIONS))
        for line in version_branches(file.read_text())
    ]
    assert files
    assert len(found) <= 5, found


def test_each_version_that_a_table_may_have_has_a_dialect():
    assert tuple(DIALECTS) == VERSIONS


@pytest.mark.parametrize(
    ("version", "pending", "completed"),
    [
        (6, f".hoodie/{REQUESTED}.replacecommit.requested", f".hoodie/{REQUESTED}.replacecommit"),
        (
            9,
            f".hoodie/timeline/{REQUESTED}.clustering.requested",
            f".hoodie/timeline/{REQUESTED}_{COMPLETED}.replacecommit",
        ),
    ],
)
def test_a_dialect_names_the_timeline_files(version, pending, completed):
    clustering, dialect = Instant(REQUESTED, "clustering"), DIALECTS[version]
    assert (dialect.path_of(clustering), dialect.path_of(clustering.completed_at(COMPLETED))) == (pending, completed)


@pytest.mark.parametrize(
    ("version", "expected", "names_its_writer"),
    [(6, f".f_{EARLIER}.log.3_0-20260102-030405006", False), (8, f".f_{REQUESTED}.log.1_0-0-0", True)],
)
def test_a_log_is_named_after_its_slice_in_version_6_and_after_its_commit_since(version, expected, names_its_writer):
    dialect = DIALECTS[version]
    log = dialect.log_name(DataFileName("f", REQUESTED), EARLIER, [DataFileName("f", EARLIER, 2)])
    assert (str(log), log.commit, dialect.names_its_writer(log)) == (expected, REQUESTED, names_its_writer)
