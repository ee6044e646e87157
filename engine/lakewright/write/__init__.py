"""From a user's rows to files: conform, stage, route, write."""
