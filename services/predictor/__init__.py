"""The model server for machines without vLLM."""
