"""This package turns rows into a commit. Rows are staged once; each attempt prepares, tags, partitions and writes."""
