"""How work gets onto the timeline, whole or not at all."""
