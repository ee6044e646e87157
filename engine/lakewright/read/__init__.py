"""Turns file slices into rows."""
