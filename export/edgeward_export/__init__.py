"""Converts a training run to a verified bundle, and installs gateways. It runs on a workstation."""
