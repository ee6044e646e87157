"""No job has an op for each table: those that go table by table make their steps when they run."""
