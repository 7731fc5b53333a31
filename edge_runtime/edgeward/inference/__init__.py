"""Opens bundles, and runs their models on a backend."""
