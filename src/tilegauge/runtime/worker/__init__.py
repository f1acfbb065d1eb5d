"""Loads modules, calls them and times them, in a process of its own.

It needs only NumPy and IREE's runtime, and nothing else of tilegauge, so its source can be sent to any interpreter.
A message, in either direction, is one line of JSON followed by the byte strings whose lengths its `sizes` lists. A
request names a method of the job's class in `op`. A reply that has `error` ends the conversation.
"""
