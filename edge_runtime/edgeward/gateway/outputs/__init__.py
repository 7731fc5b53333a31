"""Outputs for other tools: alert formats, alert files, metrics, Home Assistant discovery and the log."""
