"""Removes services and artifacts, and proves that they are gone."""
