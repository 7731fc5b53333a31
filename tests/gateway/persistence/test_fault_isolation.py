"""Test that an exception in the pipeline does not stop detection."""

from edgeward.config.settings import Settings
from edgeward.gateway.persistence.fault_isolation import PIPELINE_FAULT_REASON
from edgeward.gateway.startup import open_stopped_gateway
from support.loads import make_scan


def test_flows_that_raise_are_counted_as_rejected(tmp_path, monkeypatch):
    with open_stopped_gateway(Settings(), tmp_path) as durable:
        pipeline = durable.pipeline
        with monkeypatch.context() as patch:
            patch.setattr(pipeline._model, "backend", None)
            durable.push_flows(make_scan(0), "a")
        assert durable.push_flows(make_scan(20), "a")
        durable.prepare_shutdown()
        assert 0 < pipeline.rejections.counts[PIPELINE_FAULT_REASON] == 400 - pipeline.scored_flow_count
