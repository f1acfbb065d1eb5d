"""Loads modules, calls them and times them, in a process of its own.

It needs only NumPy and IREE's runtime, and of tilegauge only `core.machine`, so its source can be sent anywhere.
A request names a method of the job's class in `op`, and holds its arguments. A reply holds the method's `result`, or
an `error`, which ends the conversation.
"""
