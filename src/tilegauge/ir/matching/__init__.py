"""Finds the ops that a rewrite can replace, each with the views before it and its epilogue."""
