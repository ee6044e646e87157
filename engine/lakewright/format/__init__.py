"""This package knows Hudi's bytes and names, and what differs between table versions."""
