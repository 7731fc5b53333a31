"""A seeded simulation of an IoT site. It generates flow records only, never packets.

A seed must always give the same traffic, so the order of the random draws in these modules is significant.
"""
