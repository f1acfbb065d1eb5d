"""Edits that make a function of any dialect smaller: fewer ops, no weights, and smaller sizes."""
