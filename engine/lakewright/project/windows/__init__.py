"""A maintenance window plans its work, stops each table's writers, runs its services and restarts the writers."""
