"""Sends load to a running inference service."""
