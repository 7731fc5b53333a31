"""Errors, files, addresses and formatting. The lowest layer, which imports no NumPy."""
