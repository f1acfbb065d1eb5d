"""Reads MLIR through IREE's bindings, and writes it as text."""
