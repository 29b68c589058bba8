"""The peer: transformers' `generate` on the original checkpoint, in a process of its own."""

import json
import sys
import time

import torch
import transformers

from modelyard.schemas.prompting import GenerationParams


def main(folder: str, device: str, params: GenerationParams, rounds: dict[str, int]) -> None:
    """For each number of requests at once, time so many rounds. Prints the requests a second."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # most CPUs only emulate bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, use_kernels=False
    ).to(device)

    def answer(at_once: int) -> None:
        shape = at_once, params.max_input_tokens
        prompts = torch.randint(model.config.vocab_size, shape, device=device)
        replies = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=params.top_k,
            num_return_sequences=params.best_of,
            min_new_tokens=params.max_output_tokens,
            max_new_tokens=params.max_output_tokens,
        ).cpu()
        length = params.max_input_tokens + params.max_output_tokens
        assert replies.shape == (at_once * params.best_of, length)

    rates = {}
    for at_once, count in rounds.items():
        answer(int(at_once))  # a warm-up, as the servers have
        started = time.perf_counter()
        for _ in range(count):
            answer(int(at_once))
        rates[at_once] = int(at_once) * count / (time.perf_counter() - started)
    print(json.dumps(rates))


if __name__ == "__main__":
    _, folder, device, params, rounds = sys.argv
    main(folder, device, GenerationParams.model_validate_json(params), json.loads(rounds))
