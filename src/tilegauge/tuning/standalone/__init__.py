"""Holds the file that each tuned folder gets a copy of."""
