"""Processes, generated traffic and assertions that several test modules use."""
