"""What to compile for: flags, and the space of configurations for given loops."""
