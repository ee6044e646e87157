"""Where tasks run, and where their rows wait."""
