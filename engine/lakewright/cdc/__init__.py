"""This package gives a change log what it needs from stored rows: truncates, backfills and unchanged values."""
