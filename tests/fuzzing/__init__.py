"""The differential test: random models are built, called on inputs that the build never saw, and held to a framework.

The tolerances here share no code with the product's.
"""
