import pytest

from tests.cli.races import assert_racers_commit_each_file_once

pytestmark = pytest.mark.s3


@pytest.mark.slow
@pytest.mark.parametrize("command", ["load", "ingest"])
def test_two_processes_commit_each_file_once(tmp_path, monkeypatch, s3_server, command):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    assert_racers_commit_each_file_once(tmp_path, s3_server.new_url(), command)
