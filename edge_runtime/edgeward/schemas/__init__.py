"""The messages and topics that gateways, senders and operators share. It imports no NumPy."""
