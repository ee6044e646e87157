import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from lakewright.config.json_schema import project_schema, schema_text
from lakewright.project.starter import write_starter_project

REPOSITORY = Path(__file__).parents[2]
VALIDATOR = Draft202012Validator(project_schema())


def problems(project):
    return [f"{error.json_path}: {error.message}" for error in VALIDATOR.iter_errors(project)]


def examples():
    """Each project file of the repository, and each block of the docs that is one or holds settings of one."""
    top = VALIDATOR.schema["properties"].keys() - {"storage_options"}
    table = VALIDATOR.schema["$defs"]["Table"]["properties"].keys()
    for file in sorted([*REPOSITORY.glob("examples/**/lakewright.yaml"), *REPOSITORY.glob("deploy/*/lakewright.yaml")]):
        yield pytest.param(yaml.safe_load(file.read_text()), id=file.parent.name)
    for page in sorted([REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]):
        for block in map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)):
            if isinstance(block, dict) and block.keys() & top:
                yield pytest.param({"tables": {}} | block, id=page.name)
            elif isinstance(block, dict) and block.keys() & table and "attributes" not in block:
                yield pytest.param({"tables": {"orders": block}}, id=page.name)


def test_the_committed_schema_is_current():
    Draft202012Validator.check_schema(VALIDATOR.schema)
    is_current = (REPOSITORY / "lakewright.schema.json").read_text() == schema_text()
    assert is_current, "Run: uv run lakewright schema > lakewright.schema.json"


@pytest.mark.parametrize("project", list(examples()))
def test_the_schema_accepts_every_example(project):
    assert problems(project) == []


@pytest.mark.parametrize(
    "table",
    [
        {"key": ["a", "b"], "ordering": None, "max_file_size": "64MiB", "buckets": "${BUCKETS}", "merge": "my:Rule"},
        {"sources": {"drops": {"files": "*.txt", "format": "jsonl", "columns": {"a": "list<int64>"}}}},
        {"initial_load": {"database": {"url": "${URL}", "table": "orders", "schema": "public"}}},
        {
            "sources": {
                "cdc": {
                    "kafka": {
                        "bootstrap_servers": ["a:9092", "b:9092"],
                        "topic": "orders",
                        "schema_registry": "http://127.0.0.1:8081",
                        "properties": {"fetch.wait.max.ms": 10, "check.crcs": True},
                    }
                }
            }
        },
    ],
)
def test_the_schema_accepts_the_short_forms_that_the_loader_does(table):
    assert problems({"tables": {"orders": table}, "windows": None}) == []


@pytest.mark.parametrize(
    "project",
    [
        {"tables": {"orders": {"kye": "id"}}},
        {"tables": {"orders": {"type": "mor"}}},
        {"tables": {"orders": {"merge": "latest"}}},
        {"tables": {}, "alerts": {"stuck_after": 30}},
        {"tables": {}, "alerts": {"stuck_after": "PT30M"}},
        {"tables": {}, "windows": {"nightly": {"duration": "4h"}}},
        {"root": "lake"},
    ],
)
def test_the_schema_flags_mistakes(project):
    assert problems(project)


def test_a_new_project_points_editors_at_a_schema_beside_it(tmp_path):
    text = write_starter_project(tmp_path).read_text()
    path = re.match(r"# yaml-language-server: \$schema=(.*)", text)[1]
    assert json.loads((tmp_path / path).read_text()) == VALIDATOR.schema
    assert problems(yaml.safe_load(text)) == []
