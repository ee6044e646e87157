"""This package decides where tasks run, and where their rows wait."""
