"""Edgeward's models and their training, which runs on a workstation."""
