"""This package derives a table's schema and file slices from one loaded timeline."""
