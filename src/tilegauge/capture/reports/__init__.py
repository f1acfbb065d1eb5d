"""A module for each verb of `tilegauge inspect`. Its `text` yields pieces of text, and its `rows` blocks of rows.

The rows keep the fields, order and values of iree-profile's JSONL; our own fields come after them.
"""
