"""A cluster in this process that pickles every task and runs it twice, as Dask may."""

import pickle

from lakewright.execution.threads import Executor


class Doubling:
    min_size = 0

    def __init__(self):
        self.sent, self.received = [], []

    @property
    def executor(self):
        return Executor(1, self)

    def slots(self):
        return 2

    def stream(self, tasks):
        for task in tasks:
            self.sent.append(pickle.dumps(task))
            results = [pickle.dumps(self.run(self.sent[-1])) for _ in range(2)]
            self.received.append(results[len(self.sent) % 2])
            yield pickle.loads(self.received[-1])

    def run(self, content):
        return pickle.loads(content)()
