"""Two real processes that run one command on one table at the same moment."""

import json
import subprocess
import sys
from contextlib import ExitStack

import yaml

from lakewright.project import Project

FILES = 4

# Each says when it has started up, and waits for the word.
_RACER = """
import lakewright.project
from lakewright.cli.main import main
print(flush=True)
input()
main()
"""


def assert_racers_commit_each_file_once(folder, root, command):
    """The table does not exist yet, so they race to create it too. A file taken twice would be counted twice."""
    for number in range(FILES):
        (folder / f"{number}.csv").write_text(f"id,hits\nall,1\nonly{number},1\n")
    source = {"files": "*.csv", "max_batch_files": 1}
    table = {"key": "id", "merge": "partial", "strategies": {"hits": "increment"}}
    table |= {"initial_load": source} if command == "load" else {"sources": {"drops": source}}
    (folder / "lakewright.yaml").write_text(yaml.safe_dump({"root": root, "tables": {"counts": table}}))

    with ExitStack() as stack:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        racers = []
        for _ in range(2):
            arguments = [sys.executable, "-c", _RACER, command, "--json"]
            racers.append(stack.enter_context(subprocess.Popen(arguments, cwd=folder, bufsize=0, **pipes)))
            stack.callback(racers[-1].kill)
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.write(b"\n")
        outputs = [racer.communicate(timeout=120) for racer in racers]

    assert [racer.returncode for racer in racers] == [0, 0], outputs
    assert sum(len(json.loads(report)["tables"][0]["commits"]) for report, _ in outputs) == FILES
    with Project.open(folder) as project:
        counts = project.table("counts")
        hits = {row["id"]: row["hits"] for row in counts.scan().to_arrow().to_pylist()}
        assert hits == {"all": FILES} | {f"only{number}": 1 for number in range(FILES)}
        assert [instant.state for instant in counts.history()] == ["completed"] * FILES
        assert [run.outcome for run in project.runs("counts")] == ["succeeded"] * FILES
