"""One module for each built-in command. `edgeward.cli.COMMANDS` maps command names to them."""
