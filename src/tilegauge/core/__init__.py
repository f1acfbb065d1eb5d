"""Plain data and arithmetic. Nothing here knows IREE."""
