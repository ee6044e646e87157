"""Maintenance windows: the planner, a window's run, and the hooks that stop outside writers."""
