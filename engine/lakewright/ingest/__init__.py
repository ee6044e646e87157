"""Ingestion takes batches from sources, and each table's sink converts, quarantines and commits them."""
