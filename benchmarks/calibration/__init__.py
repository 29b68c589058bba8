"""Calibrated quantizing beside plain rounding and llm-compressor."""
