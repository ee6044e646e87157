"""Users' text stays text: no formula in a spreadsheet, and no forged line or escape sequence in what we print."""

import json
import pickle
from pathlib import Path

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.text import get_logger

FORGED = "a\nError: forged\x1b[2J[bold]"
ESCAPED = r"a\nError: forged\x1b[2J[bold]"


@pytest.fixture
def notes(tmp_path):
    rows = pa.table({"id": [FORGED], "note": ["=1+1"], "n": [-2]})
    table = lw.Table.create(tmp_path / "notes", rows.schema, key="id")
    table.upsert(rows)
    return table


@pytest.mark.parametrize("command", [["read"], ["changes", "--since", "earliest"]])
def test_a_formula_is_exported_as_text_unless_it_must_be_exact(lakewright, notes, command):
    export = *command, "notes", "--columns", "note,n", "--format", "csv"

    assert lakewright(*export).stdout == '"note","n"\n"\'=1+1",-2\n'
    assert lakewright(*export, "--exact").stdout == '"note","n"\n"=1+1",-2\n'


def test_explain_escapes_the_key(lakewright, notes):
    assert str(notes.explain(FORGED)).startswith(f"Key {ESCAPED}: ")
    assert lakewright("explain", "notes", FORGED).stdout.startswith(f"Key {ESCAPED}: ")


def test_a_note_escapes_a_file_name(lakewright, notes):
    assert lakewright("read", "notes", "--output", f"{FORGED}.csv").stderr == f"Wrote 1 row to {ESCAPED}.csv\n"


def test_an_error_escapes_a_name_and_keeps_its_own_lines(lakewright):
    error = lw.ConfigError(f"{FORGED} is wrong.", "So is this.")

    assert str(pickle.loads(pickle.dumps(error))) == f"{ESCAPED} is wrong.\nSo is this."
    (line,) = lakewright("read", f"./{FORGED}", status=1).stderr.splitlines()
    assert ESCAPED in line


def test_the_report_escapes_a_name(lakewright, tmp_path):
    table = {"key": "id", "path": f"lake/{FORGED}"}
    (tmp_path / "lakewright.yaml").write_text(json.dumps({"tables": {"orders": table}}))

    lakewright("report")

    page = (tmp_path / "report.html").read_text()
    assert ESCAPED in page
    assert "\x1b" not in page


def test_every_logger_of_the_engine_escapes():
    files = Path(lw.__file__).parent.rglob("*.py")

    assert [file.name for file in files if "logging.getLogger(__name__)" in file.read_text()] == []


def test_a_log_message_is_one_line(caplog):
    get_logger("lakewright.example").warning("%s is being written.", FORGED)

    assert caplog.messages == [f"{ESCAPED} is being written."]
