"""Arrow and Avro types, record keys and partition paths."""
