"""The entry point for `python -m edgeward`."""

from edgeward.cli import main

main()
