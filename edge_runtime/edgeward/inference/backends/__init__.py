"""The backends that run a bundle's model. To add one, write its module and list it in `backend_registry`."""
