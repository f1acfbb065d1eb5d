"""Edits of a module: a dispatch taken out as a program, and a function with fewer ops, no weights or smaller sizes."""
