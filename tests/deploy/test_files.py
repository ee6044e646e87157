"""The files in deploy/, held against the code that reads them. None of this needs a tool beyond Python."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import kubernetes
import pytest
import yaml
from dagster._core.instance.config import dagster_instance_config
from dagster_k8s.job import get_user_defined_k8s_config
from dagster_k8s.models import k8s_model_from_dict, k8s_snake_case_dict
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dagster_lakewright import build_definitions
from dagster_lakewright.instance import SETTINGS
from lakewright.config.project import load_project

DEPLOY = Path(__file__).parents[2] / "deploy"
VALUES = yaml.safe_load((DEPLOY / "helm-values.yaml").read_text())
(CODE,) = VALUES["dagster-user-deployments"]["deployments"]


def test_dagster_accepts_its_file_which_has_the_settings_of_a_local_instance():
    written, _ = dagster_instance_config(str(DEPLOY))
    assert {name: written[name] for name in SETTINGS} == SETTINGS


def test_the_helm_values_have_those_settings_too():
    def spelt(section):
        return {re.sub(r"_(.)", lambda found: found[1].upper(), name): value for name, value in section.items()}

    daemon, days = VALUES["dagsterDaemon"], VALUES["retention"]["sensor"]["purgeAfterDays"]
    assert {name: spelt(section.get("runs", section)) for name, section in SETTINGS.items()} == {
        "concurrency": daemon["runCoordinator"]["config"]["queuedRunCoordinator"],
        "run_monitoring": daemon["runMonitoring"],
        "sensors": daemon["sensors"],
        "telemetry": VALUES["telemetry"],
        "retention": {"sensor": {"purge_after_days": max(days.values())}},
        **VALUES["additionalInstanceConfig"],
    }


@pytest.mark.parametrize("manifest", VALUES["extraManifests"], ids=lambda each: each["metadata"]["name"])
def test_kubernetes_knows_every_field_of_the_extra_manifests(manifest):
    model = getattr(kubernetes.client, f"V1{manifest['kind']}")
    parsed = k8s_model_from_dict(model, k8s_snake_case_dict(model, manifest))
    assert kubernetes.client.ApiClient().sanitize_for_serialization(parsed) == manifest


def test_on_kubernetes_each_job_gets_a_pod_of_its_workloads_size(tmp_path, monkeypatch):
    for variable in CODE["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    monkeypatch.setenv("CONTROL_DB_URL", f"sqlite:///{tmp_path}/control.db")
    project = yaml.safe_load((DEPLOY / "project" / "lakewright.yaml").read_text())
    files = {"files": "*.csv"}
    project["tables"]["returns"] = {"key": "id", "initial_load": files, "sources": {"drops": files}}
    (tmp_path / "lakewright.yaml").write_text(yaml.safe_dump(project))
    jobs = build_definitions(tmp_path / "lakewright.yaml").resolve_all_job_defs()
    sizes = {
        job.name: get_user_defined_k8s_config(job.tags).container_config["resources"]
        for job in jobs
        if not job.name.startswith("__")
    }
    wanted = {each["name"]: json.loads(each["value"])["container_config"]["resources"] for each in CODE["env"]}
    assert sizes["ingest"] == wanted["LAKEWRIGHT_POD_BURST"]
    assert sizes["nightly"] == wanted["LAKEWRIGHT_POD_MAINTENANCE"]
    assert sizes["stream_default"] == wanted["LAKEWRIGHT_POD_CONSTANT"]
    assert len(wanted) == 3, "no job reads another variable"


def test_the_example_project_reads_the_topic_that_the_connector_writes(monkeypatch):
    monkeypatch.setenv("CONTROL_DB_URL", "postgresql://127.0.0.1/lakewright")
    connector = json.loads((DEPLOY / "compose" / "connector.json").read_text())
    source = load_project(DEPLOY / "project").tables["orders"].sources["cdc"]
    assert source.kafka.topic == f"{connector['topic.prefix']}.public.orders"


@pytest.mark.slow
def test_dask_takes_its_commands_and_all_name_one_scheduler(monkeypatch):
    from distributed.cli import dask_scheduler, dask_worker

    monkeypatch.setenv("CONTROL_DB_URL", "postgresql://127.0.0.1/lakewright")
    address = load_project(DEPLOY / "project").tables["orders"].executor.dask
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    manifests = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in VALUES["extraManifests"]}
    host, port = address.removeprefix("tcp://").split(":")
    pods = [manifests["Deployment", name]["template"] for name in (host, "lakewright-dask-worker")]
    scheduler, worker = commands = [pod["spec"]["containers"][0]["command"] for pod in pods]

    assert commands == [services[host]["command"], services["dask-worker"]["command"]]
    assert manifests["Service", host] == {"selector": pods[0]["metadata"]["labels"], "ports": [{"port": int(port)}]}
    assert str(dask_scheduler.main.make_context("scheduler", scheduler[2:]).params["port"]) == port
    assert dask_worker.main.make_context("worker", worker[2:]).params["scheduler"] == address
    assert dask_worker.main.make_context("worker", worker[2:]).params["memory_limit"] == "2GiB"
    container = pods[1]["spec"]["containers"][0]
    assert container["resources"]["limits"]["memory"] == "2Gi"
    assert "envFrom" not in container
    assert {each["valueFrom"]["secretKeyRef"]["key"][:4] for each in container["env"]} == {"AWS_"}
    assert "distributed" in pinned_versions()


def pinned_versions():
    lines = [line for line in (DEPLOY / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == [], "only pins: no URL or option"
    return dict(line.split("==") for line in lines)


def test_the_pinned_versions_satisfy_the_project_with_every_extra():
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    pinned = pinned_versions()

    def is_met(requirement):
        version = pinned.get(canonicalize_name(requirement.name))
        return requirement.name == project["name"] or (version is not None and version in requirement.specifier)

    unmet = [line for line in [*project["dependencies"], *extras] if not is_met(Requirement(line))]
    assert unmet == [], "Run deploy/renew-requirements."


def test_the_image_installs_only_the_pinned_versions_which_are_for_its_python():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    installs = re.findall(r"pip install --no-cache-dir (.*?)(?: &&|$)", dockerfile, re.MULTILINE)
    assert installs == ["--no-deps --requirement requirements.txt", "--no-deps ."]
    (python,) = set(re.findall(r"FROM python:([\d.]+)", dockerfile))
    assert f"--python-version {python} " in (DEPLOY / "renew-requirements").read_text()


def test_all_that_the_dockerfile_copies_exists_and_is_sent_to_the_build():
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    sources = {source for line in copies for source in line.split()}
    assert sources == set(re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert [source for source in sources if not (DEPLOY.parent / source).exists()] == []


@pytest.mark.parametrize(("include", "added"), [("", []), ("*.py lookups", ["hooks.py", "lookups/zones.csv"])])
def test_the_image_gets_only_the_named_files_of_a_project(tmp_path, include, added):
    given, chosen, dockerfile = tmp_path / "shop", tmp_path / "image", (DEPLOY / "Dockerfile").read_text()
    for name in ("lakewright.yaml", ".env", "client.key", "lake/orders/a.parquet", "hooks.py", "lookups/zones.csv"):
        (given / name).parent.mkdir(parents=True, exist_ok=True)
        (given / name).touch()
    assert "COPY --from=project" not in dockerfile
    (command,) = re.findall(r"^RUN --mount=from=project\S* (.*)", dockerfile, re.MULTILINE)
    script = f"INCLUDE='{include}'; " + command.replace("/chosen", f"'{chosen}'")
    subprocess.run(["sh", "-c", script], cwd=given, check=True)
    copied = {path.relative_to(chosen).as_posix() for path in chosen.rglob("*") if path.is_file()}
    assert copied == {"lakewright.yaml", *added}
