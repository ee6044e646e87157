"""This package runs a source's SQL transform."""
