"""The quarantine keeps the rows that a table could not take."""
