"""Quantizes a model one decoder layer at a time, so that it answers some text as it did before."""

METHOD = "layerwise-2"
"""In every calibrated artifact's digest. A change that alters the bytes needs a new name."""

FETCHING, WRITING, CALIBRATING = "fetching weights", "writing text", "calibrating"
UNITS = {FETCHING: "bytes", WRITING: "steps", CALIBRATING: "layers"}
"""What a calibration does, in order, and what each part counts."""
