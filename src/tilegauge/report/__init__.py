"""Turns records into tables, and tables into text."""
