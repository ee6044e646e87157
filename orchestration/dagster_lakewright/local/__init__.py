"""Dagster on one machine with no set-up: what `lakewright ui` and `lakewright demo` run."""
