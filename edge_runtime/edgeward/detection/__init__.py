"""The detection pipeline, from flows to alerts, and offline learning and evaluation."""
