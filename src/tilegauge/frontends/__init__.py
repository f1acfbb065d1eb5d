"""What can be measured: imported models, the user's MLIR, generated ops, and lists of them."""
