"""The three modes of `edgeward send`: a recording, growing logs, and a live interface."""
