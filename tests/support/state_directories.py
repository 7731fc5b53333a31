"""Create a gateway's state directory without running a gateway."""

from contextlib import contextmanager

from edgeward.gateway.startup import open_stopped_gateway
from support.loads import make_scan


@contextmanager
def open_populated_state(settings, directory):
    """Yield a DurablePipeline that has stored one incident in its snapshot, and another in its journal."""
    with open_stopped_gateway(settings, directory) as durable:
        durable.push_flows(make_scan(0, source="192.168.1.70"), "a")
        durable.commit_pending(snapshot=True)
        durable.push_flows(make_scan(20, source="192.168.1.71"), "a")
        durable.commit_pending()
        yield durable
