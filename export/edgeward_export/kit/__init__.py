"""`edgeward provision`: builds a kit, which installs a gateway offline. It does not import torch."""
