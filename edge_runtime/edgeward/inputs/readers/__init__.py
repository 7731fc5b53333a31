"""Reads recorded traffic: logs, tables and packet captures. `sources` is the entry point."""
