"""The services: each has one job and knows the others only through events."""
