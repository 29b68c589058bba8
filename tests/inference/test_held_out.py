"""Held-out loss on the real predictor, beside transformers' own with labels written out by hand."""

import aiohttp
import pytest
import torch
import transformers

from modelyard.errors import PermanentError
from modelyard.inference.chat import ChatModel
from modelyard.inference.held_out import loss_of, reply_to
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.examples import Example
from modelyard.schemas.prompting import Formatter, GenerationParams
from tests.inference.test_on_predictor import predictor  # noqa: F401

TALK = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Good day"},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": "Nothing more"},
]
# Only the last turn keeps its opening word, as with templates that strip old thoughts.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}Hm\n{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Mistral's do, it writes the system text into the last message, if that is the user's.
LATE_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<|im_start|>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}<|im_start|>{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
USER, AGAIN = (
    f"<|im_start|>user\n{it}<|im_end|>\n<|im_start|>assistant\n" for it in ("Hello", "And?")
)


async def test_the_loss_is_on_the_assistants_turns_alone(predictor, tmp_path):  # noqa: F811
    endpoint, usual = predictor
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    opening = theirs.apply_chat_template(TALK[:1], tokenize=False).partition("<|im_start|>")[0]
    (tmp_path / "chat_template.jinja").write_text(FORGETFUL)
    forgetful = ChatTokenizer.from_folder(tmp_path)

    def by_hand(*texts):
        """Each text is pieces, of which every second is the assistant's."""
        nats = count = 0
        for pieces in texts:
            parts = [theirs.encode(piece, add_special_tokens=False) for piece in pieces]
            ids = [token for part in parts for token in part]
            labels = [t if n % 2 else -100 for n, part in enumerate(parts) for t in part]
            tokens = sum(label >= 0 for label in labels)
            loss = reference(torch.tensor([ids]), labels=torch.tensor([labels])).loss
            nats, count = nats + loss.item() * tokens, count + tokens
        return pytest.approx((nats, count), abs=1e-3)

    async with aiohttp.ClientSession() as session:

        def model(tokenizer=usual, formatter=None):
            params = GenerationParams(max_output_tokens=4, best_of=1)
            return ChatModel(session, endpoint, "m", tokenizer, formatter, params, timeout=60)

        talk = Example(line=1, messages=TALK)
        first, last = "Good day<|im_end|>", "Nothing more<|im_end|>"
        assert await loss_of(talk, model(), 512) == by_hand(
            [opening + USER, first, "\n" + AGAIN, last]
        )
        unweighted = Example(line=1, messages=[TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]])
        assert await loss_of(unweighted, model(), 512) == by_hand(
            [f"{opening}{USER}{first}\n{AGAIN}", last]
        )
        assert await loss_of(talk, model(forgetful), 512) == by_hand(
            [USER, f"Hm\n{first}"], [f"{USER}{first}\n{AGAIN}", f"Hm\n{last}"]
        )

        (tmp_path / "chat_template.jinja").write_text(LATE_SYSTEM)
        briefed = Example(line=1, messages=[{"role": "system", "content": "Be brief"}, *TALK])
        assert await loss_of(briefed, model(ChatTokenizer.from_folder(tmp_path)), 512) == by_hand(
            ["<|im_start|>Be brief\n\nHello<|im_start|>", first],
            [f"<|im_start|>Hello<|im_start|>{first}<|im_start|>Be brief\n\nAnd?<|im_start|>", last],
        )

        scene = [{"role": "system", "content": "A cook."}, {"role": "system", "content": "Noon."}]
        chai = Example(line=1, messages=scene + TALK[:2], speakers=("Ada", "Bo"))
        asked = "Ada's Persona: A cook.\n####\nNoon.\n<START>\nBo: Hello\nAda:"
        assert await loss_of(chai, model(formatter=Formatter()), 512) == by_hand(
            [theirs.bos_token + asked, " Good day\n"]
        )
        assert (await reply_to(chai, model(formatter=Formatter()), 0)).prompt.text == asked

        with pytest.raises(PermanentError, match="tokens, and the model is served with 20"):
            await loss_of(talk, model(), 20)
