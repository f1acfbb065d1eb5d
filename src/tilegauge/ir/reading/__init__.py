"""What a module says: its signatures, open sizes and demands, and the dispatches that the compiler has formed."""
