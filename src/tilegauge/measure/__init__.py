"""Verification, timing, statistics and the profiler."""
