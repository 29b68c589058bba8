"""Quantizes a model one decoder layer at a time, so that it answers some text as it did before."""

METHOD = "layerwise-1"
"""In every calibrated artifact's digest. A change that alters the bytes needs a new name."""
