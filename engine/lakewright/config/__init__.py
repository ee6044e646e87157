"""Settings are validated pydantic models."""
