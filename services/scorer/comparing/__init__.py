"""Compares candidates on held-out data: by their loss, their flags and a judge."""
