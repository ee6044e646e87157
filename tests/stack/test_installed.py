"""The demo works for someone who has no checkout."""

import os
import subprocess
from pathlib import Path

import pytest

import lakewright as lw

pytestmark = pytest.mark.stack

REPOSITORY = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run(["uv", "build", "--quiet", "--out-dir", folder, REPOSITORY], check=True)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_demo_runs_from_an_install(tmp_path, source):
    environment = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH")}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run("uv", "venv", "--quiet", "env")
    run("uv", "pip", "install", "--quiet", "--no-compile-bytecode", "--python", "env", source(tmp_path / "dist"))
    run("env/bin/lakewright", "demo", "--no-ui")

    orders = lw.Table.open(tmp_path / "lakewright-demo/lake/orders")
    assert {instant.action for instant in orders.history()} == {"deltacommit", "commit", "clean"}
    assert orders.scan().count() > 0
