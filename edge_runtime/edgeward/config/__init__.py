"""Settings, and their loading from YAML, environment variables and flags."""
