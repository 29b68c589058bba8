"""From a conversation to a model's reply: tokenizer, prompt, completions client and best of n."""
