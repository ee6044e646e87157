"""A cluster that runs every task twice. The second run may come late, on a worker with hazards of its own."""

import pickle
from contextlib import suppress
from functools import partial

import lakewright as lw
from tests.execution.doubling import Doubling
from tests.simulation.world import EXPIRY_SECONDS, Process


class SimulatedCluster(Doubling):
    def __init__(self, process):
        super().__init__()
        self._process = process

    def stream(self, tasks):
        world = self._process.world
        for content in map(pickle.dumps, tasks):
            if world.random.random() < 0.5:
                self.run(content)
            else:
                delay = world.random.choice([0, 0.1, EXPIRY_SECONDS]) * world.random.random()
                worker = Process(world, f"worker of {self._process.name}", self._process.faults)
                worker.start(partial(self._run_unheard, content), delay)
            yield pickle.loads(pickle.dumps(self.run(content)))

    def _run_unheard(self, content, worker):
        """Nobody waits for this run, so it may fail."""
        with suppress(lw.LakewrightError, FileNotFoundError):
            self.run(content)
