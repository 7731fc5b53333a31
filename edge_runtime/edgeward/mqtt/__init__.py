"""The MQTT client side: the broker connection, its credentials, and the flow sender."""
