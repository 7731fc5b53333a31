"""Converts a traced model to the stages of the CPU backend."""
