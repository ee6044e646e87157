"""This source reads a Kafka topic."""
