import socket
import subprocess

import pytest

from dagster_lakewright.local.runs import LocalRuns
from dagster_lakewright.local.ui import claim
from lakewright.errors import BusyError, ConfigError
from tests.orchestration.shop import RARELY, Shop
from tests.stack.deployment import LAKEWRIGHT, free_port


def test_a_port_in_use_is_refused_with_the_remedy(shop):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(ConfigError, match=f"port {port}: address already in use.*--port"), claim(shop.file, port):
            pass


def test_a_project_has_one_ui_at_a_time(shop):
    with (
        claim(shop.file, free_port()),
        pytest.raises(BusyError, match="running already"),
        claim(shop.file, free_port()),
    ):
        pass


def test_the_instance_sends_no_telemetry_and_shows_no_welcome_dialog(shop):
    with LocalRuns.open(shop.file) as runs:
        assert not runs.instance.telemetry_enabled
        assert not runs.instance.nux_enabled


def test_a_bad_project_file_is_an_error_with_no_traceback(tmp_path):
    shop = Shop(tmp_path, windows={"clean": {"cron": RARELY}})
    command = [LAKEWRIGHT, "ui", "--project", shop.file, "--port", str(free_port())]

    done = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert done.returncode == 1
    assert "window 'clean'" in done.stderr
    assert "Traceback" not in done.stderr
