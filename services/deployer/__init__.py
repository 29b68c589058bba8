"""Starts inference services and waits until they answer."""
