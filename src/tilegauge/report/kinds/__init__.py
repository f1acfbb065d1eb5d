"""A module for each kind of result, with its `view` and its `charts`."""
