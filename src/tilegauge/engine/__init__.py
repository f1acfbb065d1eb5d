"""Compiles, verifies and times candidates, and remembers the trials."""
