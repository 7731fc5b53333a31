"""Produces flow batches from files (`readers`) and from packets (`meter`)."""
