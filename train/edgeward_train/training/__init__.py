"""The training workflow, and the Lightning loop that it runs."""
