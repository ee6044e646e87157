"""A table's upkeep. Each service plans from a snapshot, schedules the plan on the timeline, then executes it."""
