"""The installation checks of `edgeward doctor`."""
