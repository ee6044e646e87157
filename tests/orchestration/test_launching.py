import socket

import pytest

from dagster_lakewright.local.runs import LocalRuns
from dagster_lakewright.local.ui import claim
from lakewright.errors import BusyError, ConfigError
from tests.orchestration.stack import free_port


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
