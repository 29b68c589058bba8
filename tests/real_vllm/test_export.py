"""A plain `vllm serve` of an exported folder takes its weights, template and sampling."""

import shutil

import peft
import requests
import torch

from modelyard.inference.messages import Chat
from modelyard.inference.prompts import whole_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from tests.client.exporting.exports import exported, stored
from tests.completions_behaviour import NAME
from tests.quantizer.checkpoints import load
from tests.real_vllm.servers import start_vllm
from tests.tiny_models import build_adapter

MESSAGES = [{"role": "system", "content": "A pirate."}, {"role": "user", "content": "Hello there"}]


async def test_vllm_serves_a_merged_quantized_adapter_by_its_own_defaults(
    yard, tiny_llama, tmp_path
):
    lora, out = build_adapter(tmp_path / "lora", tiny_llama), tmp_path / "out"
    original = peft.PeftModel.from_pretrained(load(tiny_llama), lora)
    await yard.state.router.announce("http://127.0.0.1:9")
    await yard.start("quantizer")
    params = {"temperature": 0, "max_output_tokens": 24}
    record = await stored(yard, lora, scheme="w8a8", formatter={}, generation_params=params)
    assert record.attached
    shutil.rmtree(lora)
    await exported(yard.settings, record, out)

    with start_vllm(out, plain=True) as vllm:
        body = {"model": NAME, "messages": MESSAGES, "logprobs": True, "top_logprobs": 1}
        url, body = f"{vllm.endpoint}/v1/chat/completions", body | {"return_token_ids": True}
        answer = requests.post(url, json=body, timeout=120).json()

    prompt = whole_prompt(Chat(MESSAGES), record.formatter, ChatTokenizer.from_folder(tiny_llama))
    assert answer["prompt_token_ids"] == prompt.token_ids
    [choice] = answer["choices"]
    tokens, scores = choice["token_ids"], choice["logprobs"]["content"]
    assert len(tokens) == 24
    assert all(each["logprob"] == each["top_logprobs"][0]["logprob"] for each in scores), "greedy"

    @torch.no_grad()
    def gap(model):
        logits = model(input_ids=torch.tensor([prompt.token_ids + tokens[:-1]])).logits[0, -24:]
        theirs = logits.log_softmax(-1)[range(24), tokens]
        return (theirs - torch.tensor([each["logprob"] for each in scores])).abs().mean()

    assert gap(original) < 0.1 < 0.5 < gap(load(tiny_llama))
