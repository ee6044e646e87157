"""Monitoring checks each table, and gives alerts, metrics and a report. None of it changes a table."""
