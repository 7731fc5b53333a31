"""Converts a stream of flows to a model's inputs: site time, windows, features and graphs."""
