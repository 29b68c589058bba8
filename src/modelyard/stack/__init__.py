"""The local stack: a nats-server and every service, as processes on one machine."""
