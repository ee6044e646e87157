"""The index says where a key lives, its ordering value there, and whether it was deleted."""
