"""IREE's compiler: its stages, the cache, the specs, and the folder that is delivered."""
