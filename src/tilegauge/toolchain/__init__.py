"""All that knows IREE's programs: running them, caching their output, writing tuning specs."""
