"""The neural networks. Each takes its graph's inputs by name, and returns logits for each flow."""
