"""Alert delivery to a webhook and an MQTT broker."""
