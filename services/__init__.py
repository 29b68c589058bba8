"""The services: each has one job and knows the others only through events."""

from pathlib import Path

NAMES = tuple(sorted(module.parent.name for module in Path(__file__).parent.glob("*/service.py")))
"""Those that run on the bus. Each has a `service` module with an `open_service` function."""
