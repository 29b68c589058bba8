"""The fault harness: real processes, seeded faults, and a verdict from the outside."""
