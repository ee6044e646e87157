"""This package puts work on the timeline, whole or not at all."""
