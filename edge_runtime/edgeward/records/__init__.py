"""Flows: JSON records at the system's boundaries, and batches of NumPy columns everywhere else."""
