"""This package holds the commands and their terminal output.

A command imports the engine inside its function, so that `--help` and a mistyped option answer at once.
"""
