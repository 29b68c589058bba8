"""What travels on the bus and what is stored, with the rules for changing it. No I/O."""
