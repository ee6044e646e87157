"""From one loaded timeline to a table's schema and file slices."""
