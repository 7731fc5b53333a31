"""Clients of running gateways, which work with one site or with many."""
