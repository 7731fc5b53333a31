"""Builds and validates the variant of a model for each target and precision."""
