"""The long-running service, which reads telemetry from the broker and publishes alerts to it."""
