"""The kernel compiler, and the hash tables and memory layout that kernels use."""
