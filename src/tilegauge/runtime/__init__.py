"""Runs modules: here, on a board over ssh, or on a Dask cluster."""
