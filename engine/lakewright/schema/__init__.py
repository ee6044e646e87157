"""This package maps between Arrow's and Avro's types, and builds record keys and partition paths."""
