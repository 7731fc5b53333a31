"""Builds the graph that each model reads from a batch of flows."""
