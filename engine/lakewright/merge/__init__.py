"""This package decides which version of a key wins. Each merge rule is a module."""
