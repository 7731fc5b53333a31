"""Converts a PyTorch network to an ONNX graph."""
