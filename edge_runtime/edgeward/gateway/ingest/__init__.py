"""The path from MQTT messages to flow batches: decoding, deduplication, load shedding and receipts."""
