"""Small, real tokenizers of each common kind, built without torch or transformers."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from modelyard.inference.tokenizer import ChatTokenizer

KINDS = ["byte-level", "metaspace", "unigram"]
SPECIAL = {"<unk>": 0, "<s>": 1, "</s>": 2, "<|im_start|>": 3, "<|im_end|>": 4, "<|user|>": 5}
BOS = SPECIAL["<s>"]

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STRICT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}"
    "{% endfor %}"
)
# It shows the assistant's thoughts in the last turn only.
THINKS_AND_CALLS = (
    "{{ bos_token }}{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set text = m.content or '' %}"
    "{% if m.role == 'assistant' and not loop.last %}"
    "{% set text = text.split('</think>')[-1] | trim %}"
    "{% elif m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ '<tool_response>' if m.role == 'tool' }}{{ text }}{% for c in m.tool_calls %}"
    '<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}<|im_end|>\n'
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)

_CORPUS = [
    "system user assistant Hello there, how was your morning? I walked along the river.\n",
    "Tell me a story about the dragon who keeps a lighthouse. This is message number ten.",
]
_ALPHABET = [chr(code) for code in range(33, 127)] + ["\n"]


@functools.cache
def tokenizer_json(kind="byte-level", *, adds_bos=True, added=()):
    options = {"special_tokens": list(SPECIAL), "show_progress": False, "vocab_size": 400}
    if kind == "unigram":
        letters = [(letter, -8.0) for letter in ["▁", *_ALPHABET]]
        words = [(f"▁{word}", -4.0) for word in sorted(set(" ".join(_CORPUS).split()))]
        pieces = [(token, 0.0) for token in SPECIAL] + letters + words
        tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
        tokenizer.add_special_tokens(list(SPECIAL))
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    if kind != "unigram":
        alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "byte-level" else _ALPHABET
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
        tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_tokens(list(added))
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    return tokenizer.to_str()


def tokenizer_files(kind="byte-level", template=CHATML, *, adds_bos=True, added=(), **settings):
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template} | settings
    return {
        "tokenizer.json": tokenizer_json(kind, adds_bos=adds_bos, added=added).encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }


@functools.cache
def tiny_tokenizer(kind="byte-level", template=CHATML, *, adds_bos=True, added=()):
    return ChatTokenizer(tokenizer_files(kind, template, adds_bos=adds_bos, added=added))
