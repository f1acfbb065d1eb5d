"""Errors, files, units, settings and the host. Nothing here knows IREE."""
