"""A module for each verb of `tilegauge inspect`, with a function for each of its formats.

Each takes a `Bundle` and a `Query`, and yields its output piece by piece. JSONL keeps the rows, fields, order and
values of iree-profile; our own fields come after them.
"""
