"""Every name that the manual of release 0.1.0 shows still works."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import dagster as dg
import pyarrow as pa
import typer.main
import yaml
from typer.testing import CliRunner

import lakewright as lw
from dagster_lakewright import LakewrightResource, LakewrightTranslator, build_definitions
from dagster_lakewright.local.runs import LocalRuns
from lakewright.cli.main import app
from lakewright.project import Project, SourceFailure

NAMES = yaml.safe_load(Path(__file__).with_name("names_of_0_1_0.yaml").read_text())

PROJECT = """
tables:
  orders: {key: id, ordering: seq, sort_by: seq, sources: {drops: {files: orders/*.csv}}}
  broken: {key: id, sources: {drops: {files: broken/*.parquet}}}
windows:
  nightly: {cron: "0 0 * * *", duration: 4h, tables: [orders]}
"""
# Loading definitions starts no hook and asks no catalog.
PROJECT_WITH_EVERY_JOB = """
catalog: {type: hive, uri: "thrift://127.0.0.1:1"}
tables:
  orders: {key: id, initial_load: {files: export/*.csv}, sources: {drops: {files: orders/*.csv}}}
  clicks: {key: id, workload: constant, pool: checkout, sources: {drops: {files: clicks/*.csv}}}
pools:
  checkout: {workers: 1}
windows:
  nightly:
    cron: "0 0 * * *"
    duration: 4h
    outside_writers: {stop: "jobs:stop", restart: "jobs:start"}
"""


def test_imports(monkeypatch, tmp_path):
    (tmp_path / "lakewright.yaml").write_text(PROJECT)
    monkeypatch.chdir(tmp_path)
    modules = {name: import_module(name) for name in NAMES["imports"]}
    shown = [(module, name) for module, names in NAMES["imports"].items() for name in names]

    assert [(module, name) for module, name in shown if not hasattr(modules[module], name)] == []


def missing_from(owner, member):
    """The parts that `owner` lacks of an attribute, or of a call such as `scan(view, as_of)`."""
    name, *keywords = re.findall(r"\w+", member)
    if not hasattr(owner, name):
        return [name]
    if "(" not in member:
        return []
    parameters = inspect.signature(getattr(owner, name)).parameters
    return [f"{name}({keyword}=)" for keyword in keywords if keyword not in parameters]


def test_attributes_and_keyword_arguments(tmp_path):
    files = {"lakewright.yaml": PROJECT, "orders/1.csv": "id,seq\n1,1\n", "broken/1.parquet": "not Parquet"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    with Project.open(tmp_path / "lakewright.yaml") as project:
        batch, failure = sorted(project.ingest_many(), key=lambda result: isinstance(result, SourceFailure))
        scope = {each.__name__: each for each in (LakewrightResource, LakewrightTranslator, LocalRuns)}
        scope |= {"lw": lw, "project": project, "batch": batch, "failure": failure}
        scope["table"] = lw.Table.open(tmp_path / "lake/orders", sort_by="seq")
        owners = {expression: eval(expression, scope) for expression in NAMES["members"]}
        missing = [
            f"{expression}.{part}"
            for expression, members in NAMES["members"].items()
            for member in members
            for part in missing_from(owners[expression], member)
        ]

    assert missing == []


def test_policy_keywords(tmp_path):
    schema = pa.schema({"id": pa.int64(), "region": pa.string()})
    lw.Table.create(tmp_path, schema, key="id", partition_by="region", **NAMES["policy"])

    assert lw.Table.open(tmp_path, **NAMES["policy"]).scan().count() == 0


def test_commands_and_options():
    group = typer.main.get_command(app)
    commands = {"": group, **group.commands}
    offered = {name: {option for each in commands[name].params for option in each.opts} for name in commands}

    assert NAMES["commands"].keys() - offered.keys() == set()
    assert [
        (name, each) for name, shown in NAMES["commands"].items() for each in shown if each not in offered[name]
    ] == []


def settings_in(node, definitions, place=()):
    """Each place of a JSON Schema, with a setting or a word that it takes."""
    inner = [*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ()), node.get("items")]
    if "$ref" in node:
        inner.append(definitions[node["$ref"].rpartition("/")[2]])
    named = [("*", each) for each in (node.get("additionalProperties"), *node.get("patternProperties", {}).values())]
    named += node.get("properties", {}).items()
    for word in (*node.get("enum", ()), *node.get("properties", ())):
        yield ".".join(place), word
    for below, each in [*((place, each) for each in inner), *(((*place, name), each) for name, each in named)]:
        if isinstance(each, dict):
            yield from settings_in(each, definitions, below)


def test_settings_of_the_project_file():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    shown = {(place, word) for place, words in NAMES["settings"].items() for word in words}

    assert shown - set(settings_in(schema, schema["$defs"])) == set()


def test_dagster_definitions(tmp_path):
    (tmp_path / "lakewright.yaml").write_text(PROJECT_WITH_EVERY_JOB)
    repository = build_definitions(tmp_path / "lakewright.yaml").get_repository_def()
    offered = {
        "assets": {key.to_user_string() for key in repository.asset_graph.get_all_asset_keys()},
        "jobs": set(repository.job_names),
        "sensors": {sensor.name for sensor in repository.sensor_defs},
        "checks": {key.name for key in repository.asset_graph.get(dg.AssetKey("orders")).check_keys},
        "resources": set(repository.get_top_level_resources()),
    }

    assert [
        (kind, name) for kind, names in NAMES["dagster"].items() for name in names if name not in offered[kind]
    ] == []
    for job, config in NAMES["run_config"].items():
        dg.validate_run_config(repository.get_job(job), config)
