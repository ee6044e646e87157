"""Table services keep a table fast and small. Each plans from a snapshot, schedules its plan, then executes it."""
