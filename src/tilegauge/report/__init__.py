"""Turns records into findings, tables and charts, and those into terminal text, CSV, Markdown or HTML."""
