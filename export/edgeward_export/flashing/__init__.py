"""`edgeward flash`: installs a kit into NVIDIA's root file system, and runs NVIDIA's flashing scripts."""
