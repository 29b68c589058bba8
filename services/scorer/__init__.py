"""Judges text: the family-friendly score and best-of rewards."""
