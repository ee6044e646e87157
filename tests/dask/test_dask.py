"""A real scheduler and worker processes on loopback, with the tables on MinIO."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
import dask
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from tornado.iostream import IOStream

import lakewright as lw
from dagster_lakewright.local.runs import run_all_jobs
from lakewright.execution.dask import PickledTask
from lakewright.project import Project
from lakewright.storage.s3.client import S3Client
from lakewright.write import file_tasks
from tests.dask.servers import LoopbackCluster
from tests.execution.work import changes, create, life, rows_of, strays
from tests.orchestration.shop import Shop
from tests.s3.server import BUCKET, KEY, SECRET, free_port

pytestmark = pytest.mark.dask

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def running(s3_server, tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("dask"), s3_server.environment) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.staff(2)
    return running


def on(cluster, **settings):
    return {"dask": cluster.address, "min_size": 0, **settings}


def wait_for(path):
    deadline = time.monotonic() + 30
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} did not appear"
        time.sleep(0.02)


@contextmanager
def around_each_run(cluster, wrapper):
    """On the workers, `wrapper` is given a function that runs a file-group task once."""

    def install():
        file_tasks.plain = plain = file_tasks._run_on_worker
        file_tasks._run_on_worker = lambda *arguments: wrapper(lambda: plain(*arguments))

    cluster.client.run(install)
    try:
        yield
    finally:
        cluster.client.run(lambda: setattr(file_tasks, "_run_on_worker", file_tasks.plain))


def with_logs(location, executor):
    table = create(location, type="merge_on_read")
    table.upsert(changes(1))
    table.upsert(changes(2))
    return lw.Table.open(location, executor=executor), rows_of(table)


@pytest.mark.parametrize("type", ["copy_on_write", "merge_on_read"])
def test_every_operation_gives_what_threads_give(cluster, s3, tmp_path, type, monkeypatch):
    connect, hosts = socket.socket.connect, set()
    monkeypatch.setattr(socket.socket, "connect", lambda self, to: (hosts.add(to[0]), connect(self, to))[1])
    table, tasks = create(s3, on(cluster), type=type), {}

    def count_tasks(name):
        done = cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)
        tasks[name] = sum(done.values()) - sum(tasks.values())

    count_tasks("before")
    assert life(table, tmp_path / "far", count_tasks) == life(create(tmp_path / "near", type=type), tmp_path / "input")
    busy = {name for name, count in tasks.items() if count}
    assert busy >= {"load", "clustering", "cleaning", "upsert" if type == "copy_on_write" else "compaction"}
    assert strays(table) == []
    assert hosts <= {"127.0.0.1"}
    nodes = (psutil.Process(each.pid) for each in (cluster.scheduler, *cluster.workers.values()))
    assert {each.laddr.ip for node in nodes for each in node.net_connections()} == {"127.0.0.1"}


def test_a_worker_that_is_killed_in_mid_compaction_changes_nothing(cluster, s3, s3_server, tmp_path):
    def hang_once_written(run):
        stats = run()
        try:
            (tmp_path / "victim").symlink_to(f"{os.getpid()} {stats[0].path}")
        except FileExistsError:
            return stats
        (tmp_path / "hangs").touch()
        time.sleep(60)
        return stats

    table, expected = with_logs(s3, on(cluster))
    with around_each_run(cluster, hang_once_written), ThreadPoolExecutor(1) as background:
        compaction = background.submit(table.maintenance.compact)
        wait_for(tmp_path / "hangs")
        pid, written = str((tmp_path / "victim").readlink()).split()
        assert written in s3_server.keys(s3)
        (victim,) = (each for each in cluster.workers.values() if each.pid == int(pid))
        os.kill(victim.pid, signal.SIGKILL)
        victim.wait()
        assert compaction.result(30).slices == 2

    assert written not in s3_server.keys(s3)
    assert not any(each.logs for each in table.file_slices())
    assert (rows_of(table), strays(table)) == (expected, [])


def test_tasks_that_run_twice_at_once_leave_one_file_each(cluster, s3, tmp_path):
    def twice(run):
        with ThreadPoolExecutor(2) as pool:
            first, second = (each.result() for each in [pool.submit(run), pool.submit(run)])
        (tmp_path / str(first[0].name)).touch()
        return second

    table, expected = with_logs(s3, on(cluster))
    with around_each_run(cluster, twice):
        table.maintenance.compact()
        table.maintenance.cluster("status")
    assert len(list(tmp_path.glob("*.parquet"))) == 4
    assert rows_of(table) == expected
    assert {path.name for path in tmp_path.iterdir()}.isdisjoint(Path(path).name for path in strays(table))


def test_a_run_that_wakes_after_the_commit_leaves_nothing(cluster, s3, s3_server, tmp_path):
    def beside_a_zombie(run):
        from lakewright.commit.task_fence import TaskFence

        check, asleep = TaskFence.check, threading.Event()

        def check_then_sleep(gate):
            check(gate)
            if threading.current_thread().name == "zombie":
                asleep.set()
                wait_for(tmp_path / "committed")

        def zombie():
            try:
                run()
            except lw.ClusterError:
                (tmp_path / f"gave up {stats[0].partition}").touch()

        TaskFence.check = check_then_sleep
        threading.Thread(target=zombie, name="zombie").start()
        asleep.wait()
        TaskFence.check = check
        return (stats := run())

    table, expected = with_logs(s3, on(cluster))
    with around_each_run(cluster, beside_a_zombie):
        table.maintenance.compact()
    committed = s3_server.keys(s3)
    (tmp_path / "committed").touch()
    for region in ("eu", "us"):
        wait_for(tmp_path / f"gave up region={region}")
    assert (s3_server.keys(s3), rows_of(table)) == (committed, expected)


def test_neither_rows_nor_secrets_pass_where_they_should_not(cluster, s3, s3_server, tmp_path, monkeypatch):
    """Everything that this process moves is counted, to and from both the store and the scheduler."""
    folder, noise = f"{s3.removeprefix(f's3://{BUCKET}/')}-input", [os.urandom(2**16) for _ in range(100)]
    for name, seq in (("load-1", 1), ("load-2", 2), ("drop", 3)):
        rows = pa.table({"id": [f"k{n + seq * 30}" for n in range(100)], "seq": [seq] * 100, "noise": noise})
        pq.write_table(rows, sink := pa.BufferOutputStream())
        s3_server.client.put_object(Bucket=BUCKET, Key=f"{folder}/{name}.parquet", Body=sink.getvalue().to_pybytes())
    inputs = f"s3://{BUCKET}/{folder}"
    orders = {"key": "id", "ordering": "seq", "initial_load": {"files": f"{inputs}/load-*"}}
    orders["sources"] = {"drops": {"files": f"{inputs}/drop*"}}
    options = {"key": KEY, "secret": SECRET}
    file = {"root": s3, "storage_options": options, "executor": on(cluster), "tables": {"orders": orders}}
    (tmp_path / "lakewright.yaml").write_text(yaml.safe_dump(file))

    moved = {"store": 0, "scheduler": 0}

    async def request(client, filesystem, method, arguments, send=S3Client._request):
        reply = await send(client, filesystem, method, arguments)
        moved["store"] += len(arguments.get("Body", b"")) + len(reply.get("Body", b""))
        return reply

    def counting(transfer):
        def counted(stream, buffer):
            moved["scheduler"] += (count := transfer(stream, buffer)) or 0
            return count

        return counted

    with Project.open(tmp_path) as project:
        with monkeypatch.context() as watched:
            watched.setattr(S3Client, "_request", request)
            for name in ("read_from_fd", "write_to_fd"):
                watched.setattr(IOStream, name, counting(getattr(IOStream, name)))
            assert [each.rows for each in (*project.load("orders"), *project.ingest("orders"))] == [200, 100]
            assert project.table("orders").maintenance.cluster("seq").bytes_written > 6_000_000
        assert 0 < min(moved.values()) <= max(moved.values()) < 500_000, "one input file has 6,500,000 bytes"
        assert sorted(project.table("orders").scan().to_arrow()["seq"].to_pylist()) == [1] * 30 + [2] * 30 + [3] * 100
        assert SECRET not in repr(project.runs("orders"))

        # A failure is when Dask would print a task.
        with around_each_run(cluster, lambda run: 1 / 0), pytest.raises(ZeroDivisionError):
            project.table("orders").maintenance.cluster("id")
    story = cluster.client.run_on_scheduler(lambda dask_scheduler: str(dask_scheduler.transition_log))
    assert "lakewright_task-" in story
    assert SECRET not in story + cluster.log.read_text()
    assert SECRET not in repr(PickledTask("1", SECRET.encode()))


def test_paused_workers_are_waited_for_only_while_they_work(cluster, tmp_path):
    def set_status(name, dask_worker):
        from distributed import Status

        dask_worker.status = Status[name]

    def slowly(run):
        (tmp_path / "begun").touch()
        time.sleep(3.5)
        return run()

    table = create(tmp_path / "table", on(cluster, timeout="1s"))
    try:
        with around_each_run(cluster, slowly), ThreadPoolExecutor(1) as background:
            upsert = background.submit(table.upsert, changes(1).slice(1, 1))
            wait_for(tmp_path / "begun")
            cluster.client.run(set_status, "paused")
            assert upsert.result(30).summary.rows_inserted == 1
        with pytest.raises(lw.ClusterError, match="paused for lack of memory"):
            table.upsert(changes(2))
    finally:
        cluster.client.run(set_status, "running")


def test_the_command_line_uses_the_projects_cluster_and_ends_quietly(cluster, tmp_path):
    (tmp_path / "export.csv").write_text("id,seq\na,1\nb,1\na,2\n")
    orders = {"key": "id", "ordering": "seq", "initial_load": {"files": "export.csv"}}
    (tmp_path / "lakewright.yaml").write_text(yaml.safe_dump({"executor": on(cluster), "tables": {"orders": orders}}))
    command = [Path(sys.executable).with_name("lakewright"), "load", "orders"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "distributed" in done.stderr) == (0, False), done.stderr
    table = lw.Table.open(tmp_path / "lake" / "orders")
    assert sorted(table.scan().to_arrow()["seq"].to_pylist()) == [1, 2]
    assert [each.base.parsed.is_task_output for each in table.file_slices()] == [True]


def test_a_worker_survives_garbage_that_falls_due_while_dask_samples_its_stacks():
    """Without the guard that each task sets up, Python 3.11 hangs here."""
    script = """
import gc, sys, threading
from lakewright.execution.dask import PickledTask, lakewright_task
lakewright_task(PickledTask("", b""))
for number in range(3000):
    gc.set_threshold(1 + number % 7)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    (lambda: sys._current_frames())()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=20).returncode == 0


def test_a_worker_of_another_version_is_refused(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("lakewright.execution.dask._version", lambda: "0.0.1")
    table = create(tmp_path / "table", on(cluster))
    with pytest.raises(lw.ClusterError, match=r"A Dask worker has lakewright .*, and this process has 0\.0\.1"):
        table.upsert(changes(1))
    assert (table.history(), strays(table)) == ([], [])


def test_a_scheduler_that_is_not_there_is_reported_and_no_plan_is_left(tmp_path):
    table, _ = with_logs(tmp_path / "table", {"dask": f"127.0.0.1:{free_port()}", "min_size": 0, "timeout": "1s"})
    with pytest.raises(lw.ClusterError, match="cannot be reached"):
        table.maintenance.compact()
    assert {each.state for each in table.history()} == {"completed"}


def test_over_tls_from_no_workers_to_the_loss_of_the_last_and_of_the_scheduler(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=dask"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = {"ca-file": str(certificate)}
    for role in ("scheduler", "worker", "client"):
        tls |= {f"{role}.key": str(key), f"{role}.cert": str(certificate)}
    settings = {f"distributed.comm.tls.{name}": value for name, value in tls.items()}
    variables = {f"DASK_{name.upper().replace('.', '__').replace('-', '_')}": path for name, path in settings.items()}

    with dask.config.set(settings), LoopbackCluster(tmp_path, variables, "tls") as cluster:
        table, expected = with_logs(tmp_path / "table", on(cluster, timeout="2s"))
        with pytest.raises(lw.ClusterError, match="has had no worker for 2 s"):
            table.maintenance.compact()

        cluster.staff(1)
        with (
            around_each_run(cluster, lambda run: (run(), os._exit(1))),
            pytest.raises(lw.ClusterError, match="has had no worker"),
        ):
            table.maintenance.compact()
        assert (rows_of(table), strays(table)) == (expected, [])

        cluster.staff(1)
        assert table.maintenance.compact().slices == 2
        assert (rows_of(table), strays(table)) == (expected, [])

        pid = cluster.scheduler.pid
        cluster.client.run(
            lambda: setattr(file_tasks, "_run_on_worker", lambda *_: os.kill(pid, signal.SIGKILL) or time.sleep(9))
        )
        with pytest.raises(lw.ClusterError, match="scheduler"):
            table.upsert(changes(3, keys=10_000))
        assert rows_of(table) == expected


def test_dagsters_runs_use_the_projects_cluster(cluster, tmp_path):
    def tasks_run():
        return sum(cluster.client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    shop, before = Shop(tmp_path, tables=["orders"], executor=on(cluster)), tasks_run()
    shop.export("orders", "a.csv", (1, 1, "new"), (2, 1, "new"))
    shop.change("orders", "1.csv", (1, 2, "paid"), (3, 1, "new"))

    run_all_jobs(shop.file)

    assert shop.rows("orders", "read_optimized") == [(1, 2, "paid"), (2, 1, "new"), (3, 1, "new")]
    assert tasks_run() > before
