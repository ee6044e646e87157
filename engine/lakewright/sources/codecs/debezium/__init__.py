"""This codec reads Debezium's change events."""
