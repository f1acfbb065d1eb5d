"""Writes MLIR as text: functions, whole dispatches and transform scripts."""
