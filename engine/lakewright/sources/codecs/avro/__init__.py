"""This codec reads Avro messages whose schemas are in a registry."""
