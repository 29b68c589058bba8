"""Admits submissions and repairs drift."""
