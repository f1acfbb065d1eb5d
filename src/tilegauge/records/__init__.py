"""The typed results, and their files."""
