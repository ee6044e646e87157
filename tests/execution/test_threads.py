import threading

from lakewright.execution.threads import Executor


def test_a_read_can_be_closed_by_the_thread_that_its_workers_wait_for():
    reached, answered, closed = threading.Event(), threading.Event(), threading.Event()

    def stream():
        try:
            yield 1
            reached.set()
            yield answered.wait(20)
        finally:
            closed.set()

    read = Executor(2).interleave([stream()])
    assert (next(read), reached.wait(20)) == (1, True)
    collector = threading.Thread(target=read.close)
    collector.start()
    collector.join(20)
    assert (collector.is_alive(), closed.is_set()) == (False, False)
    answered.set()
    assert closed.wait(20)
