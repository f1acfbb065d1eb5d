"""Strategies, which propose configurations and hear scores."""
