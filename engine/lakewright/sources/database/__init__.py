"""This source loads a table of a SQL database."""
