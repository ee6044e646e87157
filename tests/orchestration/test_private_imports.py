"""Dagster may move its private names in any release, so each one that we import is tried here."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

import dagster_lakewright

PRIVATE_IMPORTS = sorted(
    (node.module, each.name)
    for file in Path(dagster_lakewright.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(file.read_text()))
    if isinstance(node, ast.ImportFrom) and node.module.startswith("dagster._")
    for each in node.names
)


def test_we_import_no_other_private_names():
    assert [name for _, name in PRIVATE_IMPORTS] == [
        "InMemoryJob",
        "StepMaterializationData",
        "execute_run",
        "RegisteredCodeLocationOrigin",
        "RemoteRepositoryOrigin",
    ]


@pytest.mark.parametrize(("module", "name"), PRIVATE_IMPORTS)
def test_dagster_still_has_the_private_name(module, name):
    assert callable(getattr(import_module(module), name))
