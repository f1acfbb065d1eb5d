"""MLIR, read through IREE's bindings and written as text. The files here are the terms that the folders share."""
