"""This package infers the types of a source's columns, and parses text into them."""
