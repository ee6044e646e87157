"""The archive holds the instants that have left the active timeline: in Parquet from version 8, and in logs before."""
