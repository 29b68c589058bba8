"""Whether `compare` picks what transformers picks, and how soon."""
