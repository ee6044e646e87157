import pytest
from typer.testing import CliRunner

from lakewright.cli.main import app
from lakewright.project import Project
from tests.project.shop import Shop, fill


@pytest.fixture
def lakewright(tmp_path, monkeypatch):
    """Run a command in this process, from `tmp_path`, and check its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture
def project(shop):
    """The shop, loaded, with a log file in each table."""
    with Project.open(shop.file) as project:
        fill(shop, project)
        yield project
