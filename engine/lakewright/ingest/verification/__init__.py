"""This package compares a table with its source database, and repairs the rows that differ."""

from lakewright.ingest.verification.comparison import verify_table
from lakewright.ingest.verification.reports import Difference, Repair, Verification

__all__ = ["Difference", "Repair", "Verification", "verify_table"]
