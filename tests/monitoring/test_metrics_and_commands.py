import json
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lakewright.errors import ConfigError
from lakewright.monitoring.metrics import serving


def scrape(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {
        (each.name.removeprefix("lakewright_"), *(each.labels[name] for name in sorted(each.labels))): each.value
        for family in families
        for each in family.samples
    }


@pytest.mark.slow
def test_the_endpoint_serves_the_figures_and_verdicts_of_the_last_check(watched):
    with serving(watched.monitor, 0) as port:
        assert ("table_bytes", "orders") not in scrape(port)
        watched.plant()
        watched.clock.skip(hours=1)
        status = watched.monitor.check("orders")
        found = scrape(port)
        with pytest.raises(ConfigError, match="already in use"), serving(watched.monitor, port):
            pass
    assert {name: found[f"table_{name}", "orders"] for name in status.figures} == status.figures
    assert (found["check_failing", "stuck_instant", "orders"], found["check_failing", "freshness", "orders"]) == (1, 0)
    assert (found["alerts_open", "stuck_instant"], found["alerts_queued", "1"], found["control_up",]) == (1, 1, 1)


@pytest.mark.slow
def test_the_endpoint_says_so_when_the_control_database_is_down(watched):
    watched.project.close()
    (watched.shop.folder / ".lakewright" / "control.db").write_text("damaged" * 1000)
    with serving(watched.project.monitor, 0) as port:
        assert scrape(port) == {("control_up",): 0, ("tables",): 2}


@pytest.mark.slow
def test_check_alerts_without_dagster_and_fails_while_a_check_does(watched, lakewright):
    assert lakewright("check").stdout == "2 tables checked, 0 failing.\n"
    watched.plant(time="20200101000000000")
    assert "orders: stuck_instant\n  The deltacommit 20200101000000000" in lakewright("check", status=1).stdout
    assert watched.hook.titles == ["Alert: stuck instant, orders"]
    (table,) = json.loads(lakewright("check", "returns", "--json").stdout)["tables"]
    assert table["checks"]["stuck_instant"]["passed"]
    assert "table orders: stuck_instant, since" in lakewright("alerts").stdout


def test_validate_refuses_a_url_that_no_alert_could_reach_and_sends_nothing(empty, lakewright):
    empty.configure({"notify": [empty.hook.url, "slcak://hunter2"]})
    refusal = lakewright("validate", status=1).output
    assert "Apprise cannot use entry 2 of `alerts.notify`" in refusal
    assert ("hunter2" in refusal, empty.hook.paths) == (False, [])


def test_alerts_tests_its_destinations_and_dismisses_a_job(empty, lakewright):
    lakewright("alerts", "--test")
    assert empty.hook.titles == ["Test of lakewright's alerts"]
    empty.hook.status = 404
    assert "answered with status 404" in lakewright("alerts", "--test", status=1).stderr
    empty.monitor.run_failed("load", "No disk left.")
    assert "No job 'laod'" in lakewright("alerts", "--dismiss", "laod", status=1).stderr
    assert json.loads(lakewright("alerts", "--dismiss", "load", "--json").stdout)["alerts"] == []
