"""This package reads and writes the `files` partition of Hudi's metadata table."""
