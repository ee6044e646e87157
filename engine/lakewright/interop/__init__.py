"""This package deals with other engines: their writers, deletes, checkpoints and reading faults."""
