"""The gateway: the HTTP API and the web console."""
