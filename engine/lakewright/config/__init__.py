"""Settings, as validated pydantic models."""
