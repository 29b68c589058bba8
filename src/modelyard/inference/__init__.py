"""Reaches a deployed model: `models.acquire`, and the prompts and completions that go with it."""
