"""Reads .ireeprof captures into NumPy tables, and reports on them."""
