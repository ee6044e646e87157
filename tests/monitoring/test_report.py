import re
import shutil

import pyarrow as pa
import pytest
from playwright.sync_api import expect, sync_playwright

import lakewright as lw
from lakewright.monitoring.report import page as report

HOSTILE = "<img src=x onerror=alert(1)>"
NO_CALLS_OUT = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture
def fleet(watched):
    """`orders` has a dead write, `returns` is damaged, `later` awaits its load, and `regions` has hostile values."""
    tables = {"orders": {}, "returns": {}, "later": {}, "regions": {"partition_by": "region"}}
    watched.configure(tables=tables)
    rows = pa.table({"id": list("abc"), "seq": [1, 1, 1], "region": ["eu", "us", HOSTILE]})
    regions = lw.Table.create(
        watched.shop.folder / "lake" / "regions",
        rows.schema,
        key="id",
        ordering="seq",
        partition_by="region",
        type="merge_on_read",
    )
    regions.upsert(rows)
    regions.upsert(rows.slice(1, 1))
    watched.plant(time="20200101000000000")
    watched.shop.damage_a_log_file("returns")
    watched.monitor.run_failed("load", HOSTILE)
    return watched


@pytest.mark.slow
def test_the_report_shows_every_table_keeps_text_as_text_and_changes_nothing(fleet, lakewright):
    assert lakewright("report").stdout == "Wrote report.html.\n"
    html = (fleet.shop.folder / "report.html").read_text()
    assert re.findall(r'<section class="table" id="table-(\w+)"', html) == ["orders", "returns", "later", "regions"]
    for text in ("2 of 4 tables need attention", "The deltacommit 20200101000000000 is still inflight", "cut short"):
        assert text in html
    assert "&lt;img src=x onerror=alert(1)&gt;" in html
    assert not re.search(r"<img|url\(|@import|https?://|hook-secret", html)
    assert (fleet.monitor.latest(), fleet.hook.messages) == ({}, [])


@pytest.mark.slow
def test_a_table_with_many_files_shows_the_worst_and_counts_them_all(fleet, monkeypatch):
    monkeypatch.setattr(report, "_MAX_SLICES", 1)
    html = "".join(report.render(fleet.monitor, ["regions"]))
    slices = html[html.index("File slices") :]
    assert "1 of 3" in slices
    assert re.findall(r'<td class="name">(.*?)<', slices) == ["region=us"]
    assert re.findall(r'<i class="(base|log)" style="height[^>]*><b[^>]*>(\d+)', html) == [("base", "3"), ("log", "1")]


@pytest.mark.slow
def test_the_report_outlives_the_control_database(fleet, lakewright):
    fleet.project.close()
    (fleet.shop.folder / ".lakewright" / "control.db").write_text("damaged" * 1000)
    lakewright("report", "orders", "--output", "orders.html")
    html = (fleet.shop.folder / "orders.html").read_text()
    assert "1 of 1 table needs attention" in html
    assert "cannot be used" in html


@pytest.mark.stack
def test_an_operator_filters_sorts_and_opens_a_table_in_the_browser(fleet, lakewright):
    lakewright("report")
    chromium, file, seen = shutil.which("chromium"), (fleet.shop.folder / "report.html").as_uri(), []
    assert chromium, "This test needs chromium on PATH."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=NO_CALLS_OUT).new_page()
        page.on("request", lambda request: seen.append(request.url))
        for trouble in ("dialog", "pageerror", "console"):
            page.on(trouble, lambda event: seen.append(event))
        page.goto(file)
        names = page.locator("#fleet tbody tr:visible td.name")
        page.get_by_role("button", name="Size").click()
        expect(names.first).to_have_text("regions")
        page.get_by_label("Filter the tables").fill("stuck")
        expect(names).to_have_text(["orders"])
        names.get_by_role("link").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("orders failing")
        expect(page.get_by_role("cell", name="inflight")).to_be_visible()
        page.go_back()
        expect(page.get_by_role("heading", level=1)).to_contain_text("need attention")
    assert seen == [file]
