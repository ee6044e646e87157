"""Each revision has a module."""
