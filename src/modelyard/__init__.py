"""Quantize, deploy, stress-check, rank and tear down Hugging Face chat models."""
