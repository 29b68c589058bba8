"""The prompts of a comparison that was given no data."""

from pathlib import Path

from modelyard.documents.examples import read_examples
from modelyard.schemas.examples import Example


def built_in() -> list[Example]:
    """The first 16 are varied, and a small model answers them briefly. Blocks."""
    examples, _ = read_examples(Path(__file__).with_suffix(".jsonl"))
    return examples
