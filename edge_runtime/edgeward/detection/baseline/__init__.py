"""Per-device profiles, learned without labels, and the anomaly detector that uses them."""
