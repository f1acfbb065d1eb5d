"""The CPU: its flags, its layouts and tiles, and the space that they span."""
