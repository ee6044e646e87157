"""This package registers a table's schema and partitions in Glue or a Hive metastore, as Hudi's own sync does."""
