"""Writes guards into a model in linalg: checks that fail a call whose sizes or indices the model does not allow."""
