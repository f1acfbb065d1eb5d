"""The three steps of IREE's old dispatch_profiler, over the session that `bench` uses."""
