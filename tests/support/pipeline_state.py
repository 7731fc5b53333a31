"""Simulates a restart by moving a snapshot between pipelines."""

from edgeward.gateway.persistence.snapshot import create_snapshot, restore_snapshot


def copy_state(source, destination):
    """Restore a snapshot of the pipeline `source` into `destination`. Return the skipped components."""
    snapshot = create_snapshot(source.get_stateful_components())
    return restore_snapshot(destination.get_stateful_components(), snapshot)
