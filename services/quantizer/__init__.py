"""Checkpoint in, quantized artifact out."""
