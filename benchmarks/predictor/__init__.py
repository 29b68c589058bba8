"""The predictor beside transformers and llama.cpp: `python -m benchmarks.predictor --help`."""
