"""How well the flags tell ruined models from sound ones, on real weights."""
