"""NATS JetStream alone: the link, streams, consumers, tables and leases. It knows no submission."""
