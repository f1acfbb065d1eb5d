"""The steps of a profile, each of which adds to its row."""
