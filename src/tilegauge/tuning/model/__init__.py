"""Tunes a whole model: race plans, tune the hot kernels alone, try the winners in place, check the whole."""
