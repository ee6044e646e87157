"""Sources read changes from files, topics and databases. They know no table."""
