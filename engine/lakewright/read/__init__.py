"""This package turns file slices into rows."""
