"""The arena's arithmetic: pairs, ratings and evidence, apart from the bus."""
