"""Measures a fleet: how fast its definitions load, how soon a streamed row is readable, and whether memory is level.

uv run python -m benchmarks.fleet [load] [stream] [cycle] [--tables 200] [--seconds 330] [--scratch FOLDER]

The project's target is `stream --tables 1000 --interval 30 --seconds 1800`.
`stream` needs Java, Maven and PostgreSQL, as the tests do. It starts Kafka, and Dagster as deploy/ configures it.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import confluent_kafka as kafka
import numpy as np
import psutil
import yaml
from confluent_kafka.admin import AdminClient, NewTopic

from lakewright import Table
from lakewright.format.instants import parse_time
from lakewright.project import Project
from lakewright.sources.kafka.checkpoint import TopicCheckpoint
from tests.kafka.servers import running_kafka
from tests.stack.deployment import NO_CALLS_OUT, Deployment, eventually
from tests.support.postgres import Database, running_postgres

DEFAULTS = {"type": "merge_on_read", "key": "id", "ordering": "seq"}
RARELY = {"cron": "0 0 29 2 *"}
LOAD = "from dagster_lakewright.workspace import defs; defs().get_repository_def().load_all_definitions()"
POOLS = ("first", "second")  # a process for each core
SECONDS_BETWEEN_ROWS = 1  # of each table, so that every table commits in every interval


def write_project(folder: Path, tables: dict, **settings: object) -> Path:
    folder.mkdir(exist_ok=True)
    schedules = {"ingestion": RARELY, "cleaning": RARELY, "clustering": RARELY, "windows": {"nightly": RARELY}}
    file = folder / "lakewright.yaml"
    file.write_text(yaml.safe_dump({"defaults": DEFAULTS, "tables": tables, **schedules, **settings}))
    return file


def topic(address: str, name: str) -> dict:
    return {"cdc": {"kafka": {"bootstrap_servers": address, "topic": name}}}


def load(folder: Path, count: int = 1000) -> None:
    """All that the code server does before it can answer, against `import dagster`, each in a new process."""
    tables = {
        f"t{n}": {"initial_load": {"files": f"exports/t{n}/*.csv"}, "sources": topic("127.0.0.1:9092", f"t{n}")}
        | ({} if n % 5 else {"workload": "constant"})
        for n in range(count)
    }
    environment = {**os.environ, **NO_CALLS_OUT, "LAKEWRIGHT_PROJECT": str(write_project(folder, tables))}

    def seconds(code: str) -> tuple[float, float]:
        timed = f"import os, time; t = time.perf_counter(); {code}; print(time.perf_counter() - t, time.process_time())"
        command = [sys.executable, "-W", "ignore", "-c", f"{timed}; os.sys.stdout.flush(); os._exit(0)"]
        wall, cpu = subprocess.check_output(command, env=environment).split()
        return float(wall), float(cpu)

    bare, ours = np.median([(seconds("import dagster"), seconds(LOAD)) for _ in range(7)], axis=0)
    print(f"{count:,} tables load in {ours[0]:.2f} s, {ours[0] / bare[0]:.2f} times Dagster's bare {bare[0]:.2f} s")
    print(f"  in CPU time: {ours[1]:.2f} s, {ours[1] / bare[1]:.2f} times {bare[1]:.2f} s")


def stream(folder: Path, count: int, seconds: int, interval: int) -> None:
    """A row's delay runs from just before it is sent to the completion of the commit that holds it."""
    names = [f"t{n}" for n in range(count)]
    for part in ("kafka", "home"):
        (folder / part).mkdir(parents=True)
    with running_kafka(folder / "kafka") as broker, running_postgres() as postgres:
        admin, database = AdminClient({"bootstrap.servers": broker.address, "log_level": 0}), postgres.new_database()
        for start in range(0, count, 100):
            for made in admin.create_topics([NewTopic(name, 1) for name in names[start : start + 100]]).values():
                made.result()
        say("Kafka has the topics")
        settings = {"workload": "constant", "commit_interval": f"{interval}s"}
        tables = {
            name: {"sources": topic(broker.address, name), "pool": POOLS[number % len(POOLS)], **settings}
            for number, name in enumerate(names)
        }
        file = write_project(folder, tables, control=database.url, pools={pool: {} for pool in POOLS})
        feed = Feed(broker.address, names)
        feed.send()
        with Deployment(file, folder / "home", database) as stack, Project.open(file) as project:
            say("Dagster is up")
            eventually(lambda: runs(database).get("ingest", 0) >= count, "every table's first commit", 900)
            say("every table has its first commit")
            feed.run(interval)  # to settle
            began, cpu_before, parts_before = time.time(), cpu_seconds(stack.processes()), cpu_by_part(stack, database)
            samples = list(watch(feed, stack, database, seconds))
            ended, cpu = time.time(), cpu_seconds(stack.processes()) - cpu_before
            by_part = {part: used - parts_before.get(part, 0) for part, used in cpu_by_part(stack, database).items()}
            for name in names:
                eventually(partial(feed.has_arrived, project, name), "the last rows", 300)
            upkeep = [run["status"] for run in stack.runs(pipelineName="maintain")]
            report_ended_streams(stack)
            stack.kill()
            done, failed = runs(database), runs(database, "failed")
            say("reading the timelines")
            found = [delays_of(project.table(name), feed.times, began, ended) for name in names]
    rows, commits = zip(*found, strict=True)
    sent, delay = np.concatenate(rows).T
    print(f"{count} streaming tables: {len(delay):,} rows in {sum(commits):,} commits over {ended - began:.0f} s")
    median, p99 = np.percentile(delay, [50, 99])
    print(f"  readable after {median:.1f} s at the median, {p99:.1f} s at p99: {p99 / interval:.2f} commit intervals")
    minutes = (sent - began) // 60
    by_minute = (f"{np.percentile(delay[minutes == minute], 99):.1f}" for minute in np.unique(minutes))
    print(f"  p99 of each minute: {', '.join(by_minute)}; runs of `maintain`: {', '.join(upkeep) or 'none'}")
    print(f"  runs in the ledger: {done}; failed: {failed or 'none'}")
    print(f"  CPU: {cpu / (ended - began):.2f} cores, {1000 * cpu / sum(commits):.0f} ms for a commit, all included")
    print(f"    ms by part: {', '.join(f'{part} {1000 * used / sum(commits):.1f}' for part, used in by_part.items())}")
    third = max(1, len(samples) // 3)
    for what, column in (("all of Dagster's processes", 0), ("the streams", 1)):
        sizes = [sample[column] for sample in samples]
        first, last = statistics.mean(sizes[:third]), statistics.mean(sizes[-third:])
        print(f"  memory of {what}: at most {max(sizes):,.0f} MB; {first:,.0f} MB in the first third, {last:,.0f} last")
        print(f"    each half minute: {', '.join(f'{size:.0f}' for size in sizes[::3])}")


def report_ended_streams(stack: Deployment) -> None:
    """A stream that was replaced spoils the figures of CPU and memory, so say which, with Dagster's errors."""
    streams = {pool: [run["status"] for run in stack.runs(pipelineName=f"stream_{pool}")] for pool in POOLS}
    if any(statuses != ["STARTED"] for statuses in streams.values()):
        errors = (line for line in stack.output().splitlines() if "ERROR" in line or "Error" in line)
        print(f"Runs of the streams: {streams}", *errors, sep="\n")


def say(step: str) -> None:
    print(f"[{time.time() - psutil.Process().create_time():4.0f} s] {step}", flush=True)


def runs(database: Database, outcome: str = "succeeded") -> dict[str, int]:
    """Counts the ledger's entries by their kind."""
    if database.run("SELECT to_regclass('lakewright_runs')") == [(None,)]:
        return {}
    return dict(database.run(f"SELECT kind, count(*) FROM lakewright_runs WHERE outcome = '{outcome}' GROUP BY 1"))


def watch(feed: "Feed", stack: Deployment, database: Database, seconds: int) -> Iterator[tuple[float, float]]:
    """Feeds the tables and yields the memory every ten seconds. Each half minute it says how things stand."""
    since, done, used = time.time(), runs(database), cpu_by_part(stack, database)
    for number in range(1, seconds // 10 + 1):
        feed.run(10)
        yield (held := memory(stack))
        if number % 3 == 0:
            passed, done_before, used_before = time.time() - since, done, used
            since, done, used = time.time(), runs(database), cpu_by_part(stack, database)
            rates = ", ".join(f"{kind} {(n - done_before.get(kind, 0)) / passed:.1f}" for kind, n in done.items())
            cores = ", ".join(f"{part} {(cpu - used_before[part]) / passed:.2f}" for part, cpu in used.items())
            say(f"a second: {rates}; cores: {cores}; {held[0]:.0f} MB, {held[1]:.0f} in the streams")


class Feed:
    """Sends every table a row at a steady pace: a new key, or an update of an earlier one."""

    def __init__(self, address: str, names: list[str]) -> None:
        self._producer = kafka.Producer({"bootstrap.servers": address, "linger.ms": 50, "log_level": 0})
        self._names, self._random, self._seq = names, random.Random(7), 0
        self.times: list[float] = []  # by offset

    def send(self) -> None:
        self._seq += 1
        self.times.append(time.time())
        for name in self._names:
            key = self._random.randrange(self._seq) if self._random.random() < 0.8 else self._seq
            row = {"id": key, "seq": self._seq, "status": "paid", "sent": time.time()}
            self._producer.produce(name, json.dumps(row), str(key))
        assert not self._producer.flush(60)

    def run(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (began := time.monotonic()) < end:
            self.send()
            time.sleep(max(0, began + SECONDS_BETWEEN_ROWS - time.monotonic()))

    def has_arrived(self, project: Project, name: str) -> bool:
        return TopicCheckpoint.parse(project.table(name).checkpoints()["cdc"]).offsets[0] == self._seq


def delays_of(table: Table, sent: list[float], began: float, ended: float) -> tuple[np.ndarray, int]:
    """Each row's time and delay, and the number of commits, in that span. A commit's checkpoint tells its rows."""
    completed = {each.requested: each.completed for each in table.history(archived=True)}
    moves = {time: moved["cdc"] for time, moved in table.checkpoint_history(archived=True).items() if "cdc" in moved}
    ends = [TopicCheckpoint.parse(checkpoint).offsets[0] for checkpoint in moves.values()]
    times = np.array([parse_time(completed[requested]).timestamp() for requested in moves])
    readable = times[np.searchsorted(ends, np.arange(len(sent)), side="right")]
    rows = np.column_stack([sent, readable - sent])
    return rows[(began <= rows[:, 0]) & (rows[:, 0] <= ended)], int(((began <= times) & (times <= ended)).sum())


def memory(stack: Deployment) -> tuple[float, float]:
    """Proportional set sizes, which count once what processes share. The streams are the code server's oldest runs."""
    sizes = {}
    for process in stack.processes():
        with suppress(psutil.Error):
            sizes[process] = process.memory_full_info().pss / 1e6
    runs = sorted((p for p in sizes if is_a_run(p)), key=psutil.Process.create_time)
    return sum(sizes.values()), sum(sizes[each] for each in runs[: len(POOLS)])


def is_a_run(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "spawn_main" in " ".join(process.cmdline())
    return False


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def cpu_by_part(stack: Deployment, database: Database) -> dict[str, float]:
    """Seconds of the streams, of the rest of Dagster, and of the servers and the feed that share their cores."""
    streams = sorted(filter(is_a_run, stack.processes()), key=psutil.Process.create_time)[: len(POOLS)]
    used = {"streams": sum(sum(each.cpu_times()[:2]) for each in streams)}
    used["sensors and services"] = cpu_seconds(stack.processes()) - used["streams"]
    used["Kafka"] = cpu_seconds(each for each in psutil.Process().children() if each.name() == "java")
    with database.connect() as connection:
        server = psutil.Process(connection.info.backend_pid).parent()
    return used | {"PostgreSQL": cpu_seconds([server, *server.children()]), "the feed": time.process_time()}


def cycle(folder: Path, count: int = 4000, cycles: int = 10, busy: int = 20) -> None:
    """One process goes round ten-row tables. It opens each in every cycle, and `busy` others have rows each time."""
    tables = {f"t{n}": {"sources": {"drops": {"files": f"changes/t{n}/*.csv"}}} for n in range(count)}
    file, process = write_project(folder, tables), psutil.Process()

    def drop(name: str, seq: int) -> None:
        (folder / "changes" / name).mkdir(parents=True, exist_ok=True)
        (folder / "changes" / name / f"{seq}.csv").write_text("id,seq\n" + "".join(f"{n},{seq}\n" for n in range(10)))

    with Project.open(file) as project:
        drop("t0", 0)
        list(project.ingest("t0"))
        for name in list(tables)[1:]:
            shutil.copytree(folder / "lake" / "t0", folder / "lake" / name)
        for number in range(1, cycles + 1):
            for table in range(number * busy, (number + 1) * busy):
                drop(f"t{table}", number)
            began = time.perf_counter()
            assert sum(each.rows for each in project.ingest_many()) == 10 * busy
            held = f"{process.memory_info().rss / 1e6:.0f} MB, {process.num_fds()} open files"
            print(f"cycle {number} of {count:,} tables: {time.perf_counter() - began:.1f} s, {held}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["load", "stream"])
    parser.add_argument("--tables", type=int, default=200, help="that stream")
    parser.add_argument("--seconds", type=int, default=330, help="of streaming that are measured")
    parser.add_argument("--interval", type=int, default=10, help="the commit interval, in seconds")
    parser.add_argument("--scratch", type=Path)
    given = parser.parse_args()
    parts = {"load": load, "cycle": cycle, "stream": lambda at: stream(at, given.tables, given.seconds, given.interval)}
    for part in given.parts:
        with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
            parts[part](Path(scratch))
