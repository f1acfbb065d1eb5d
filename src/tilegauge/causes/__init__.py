"""Says why a kernel is slow: reads its machine code, samples where it runs, and weighs what takes the time."""
