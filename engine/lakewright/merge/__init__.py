"""Which version of a key wins."""
