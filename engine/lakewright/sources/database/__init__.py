"""A table of a SQL database as an initial load."""
