"""`modelyard doctor`: what an installation depends on, checked from outside."""
