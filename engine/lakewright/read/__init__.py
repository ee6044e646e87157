"""From file slices to rows."""
