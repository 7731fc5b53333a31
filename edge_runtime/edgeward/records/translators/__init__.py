"""Translates other flow meters' JSON events to flow records. Each meter has one module."""
