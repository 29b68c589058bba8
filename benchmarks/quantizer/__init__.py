"""The quantizer beside llm-compressor and cp. Run `python -m benchmarks.quantizer --help`."""
