"""Adoption takes over another engine's table, and the options of the job that wrote it."""
