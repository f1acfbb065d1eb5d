"""Spends a budget of error on cheaper products, layer by layer, where that saves the most time."""
