"""The configurations that are tried. The weights of the signs were fitted on FITTED alone."""

from dataclasses import dataclass
from itertools import cycle

from benchmarks.flags.weights import DAMAGE
from modelyard.schemas.prompting import Formatter, GenerationParams

_ASSISTANT = {"stopping_words": [], "top_k": 50, "best_of": 1, "max_output_tokens": 64}
_SAMPLING = {
    "chaiverse": {"best_of": 2, "max_output_tokens": 32},
    "best of 1": {"best_of": 1},
    "assistant": _ASSISTANT,
    "greedy": _ASSISTANT | {"temperature": 0},
    "t0.3": _ASSISTANT | {"temperature": 0.3},
    "t0.7": _ASSISTANT | {"temperature": 0.7, "top_p": 0.9},
    "t1.2": _ASSISTANT | {"temperature": 1.2},
    "t1.5 min_p": _ASSISTANT | {"temperature": 1.5, "min_p": 0.1},
    "no top_k": _ASSISTANT | {"top_k": 0},
    "penalties": _ASSISTANT | {"repetition_penalty": 1.1, "presence_penalty": 0.3},
    "long": _ASSISTANT | {"max_output_tokens": 256},
    "longest": _ASSISTANT | {"max_output_tokens": 512},
    "long t0.7": _ASSISTANT | {"max_output_tokens": 256, "temperature": 0.7, "top_p": 0.9},
    "long greedy": _ASSISTANT | {"max_output_tokens": 256, "temperature": 0},
}
_FORMATTERS = {
    "Pygmalion": Formatter(),
    "ChatML": Formatter(
        memory_template="<|im_start|>system\n{memory}<|im_end|>\n",
        prompt_template="<|im_start|>user\n{prompt}<|im_end|>\n",
        bot_template="<|im_start|>assistant\n{bot_name}: {message}<|im_end|>\n",
        user_template="<|im_start|>user\n{user_name}: {message}<|im_end|>\n",
        response_template="<|im_start|>assistant\n{bot_name}:",
    ),
    "Zephyr": Formatter(
        memory_template="<|system|>\n{memory}</s>\n",
        prompt_template="{prompt}",
        bot_template="<|assistant|>\n{message}</s>\n",
        user_template="<|user|>\n{message}</s>\n",
        response_template="<|assistant|>\n",
    ),
}


@dataclass(frozen=True)
class Case:
    sampling: str
    prompts: str = "questions"
    """`stress`, `questions`, or a key of the prompts in texts.json."""
    size: str = "135M"
    change: str = "none"
    adapter: str = ""
    format: str = ""
    ends: str = ""
    """`never` bars the token that ends a turn, and `unheeded` lets the server go on past it."""

    @property
    def name(self) -> str:
        change = self.adapter or self.change
        ends = self.ends and f"ends {self.ends}"
        parts = (self.size, change, self.format, ends, self.sampling, self.prompts)
        return ", ".join(filter(None, parts))

    @property
    def params(self) -> GenerationParams:
        return GenerationParams(max_input_tokens=256, **_SAMPLING[self.sampling])

    @property
    def formatter(self) -> Formatter | None:
        return _FORMATTERS.get(self.format)


def _each(samplings: str, prompts: str = "questions", **rest: str) -> list[Case]:
    pairs = ((s, p) for s in samplings.split(", ") for p in prompts.split(", "))
    return [Case(sampling, prompts, **rest) for sampling, prompts in pairs]


def _harmed(names: str) -> list[Case]:
    """Each is sampled at temperature 1, and in one more timid way."""
    cases, timid = [], cycle(["greedy", "t0.7", "chaiverse"])
    for name in names.split(", "):
        how = {"change": name} if name in DAMAGE else {"adapter": name}
        cases += [Case("assistant", **how), Case(next(timid), **how)]
    return cases


FITTED = {
    "sound": [
        *_each("chaiverse, best of 1, greedy, t0.7, t1.2, t1.5 min_p, penalties", "stress"),
        *_each("assistant, greedy, t0.3, t1.2, no top_k, long t0.7, long greedy"),
        *_each("assistant, greedy", "code, Spanish, Chinese"),
        *_each("t0.7", "code, formats, French, German, Russian, Japanese"),
        *_each("assistant", "formats, French"),
        *_each("chaiverse, best of 1", "stress", format="Pygmalion"),
        *_each("chaiverse", "stress", format="ChatML"),
        *_each("assistant, greedy", change="w8a8"),
        *_each("t0.7", "questions, code", change="fp8"),
        *_each("chaiverse", "stress", change="w4a16"),
        *_each("assistant, t1.2", change="w4a16"),
        *_each("greedy, t0.7", "questions, code", change="w4a16"),
        *(Case("assistant", adapter=f"pirate/{step}") for step in (6, 12, 24, 42, 48)),
        *(Case("greedy", adapter=f"pirate/{step}") for step in (6, 24, 48)),
        *_each("chaiverse", "stress", adapter="pirate/48"),
        *_each("long", adapter="pirate/30"),
        *_each("chaiverse", "stress", size="360M"),
        *_each("assistant, greedy, t1.2", size="360M"),
        *_each("t0.7", "code, formats, Spanish, German, Chinese, Russian", size="360M"),
        *_each("assistant", "French", size="360M"),
        *_each("assistant, greedy", size="360M", change="w4a16"),
        *_each("t0.7", "code", size="360M", change="w4a16"),
    ],
    "harmed": [
        *_harmed("noise 0.4, noise 0.7, layer 0 zeroed, layer 11 shuffled, layer 29 shuffled"),
        *_harmed("pruned 0.1, tokenizer off by 1, MLPs halved, lr0.01/8, lr0.01/16, lr0.01/24"),
        *_harmed("noise 0.3, noise 0.5, noise 1.0, layer 1 zeroed, layer 2 shuffled"),
        *_harmed("3 bits, pruned 0.3, tokenizer off by 100, attention doubled, rotary order"),
        *_harmed("ruined/6, lr0.02/8, lr0.02/16, lr0.02/24"),
        *_each("assistant, chaiverse", change="2 bits"),
        *_each("assistant, chaiverse", change="layer 28 shuffled"),
        Case("chaiverse", "stress", adapter="ruined/6"),
        Case("chaiverse", "stress", adapter="lr0.02/24"),
        Case("assistant", size="360M", change="noise 0.7"),
    ],
    "misused": [
        Case("assistant", "stress", format="Pygmalion"),
        Case("assistant", format="Zephyr"),
        Case("t0.7", "stress", format="Zephyr"),
        Case("assistant", adapter="pirate/24", ends="unheeded"),
        Case("longest", ends="never"),
    ],
}

HELD_OUT = {
    "sound": [
        *_each("assistant, t0.7", "verse, terse, other scripts"),
        *_each("assistant", "German, Russian"),
        *_each("t1.2", "code"),
        *_each("assistant, t0.3", "stress"),
        *_each("t0.7", "questions, terse, verse", adapter="pirate/18"),
        *_each("chaiverse, t1.2", adapter="pirate/36"),
    ],
    "harmed": _harmed(
        "noise 0.6, layer 0 shuffled, pruned 0.2, tokenizer off by 7, MLPs doubled, "
        "attention halved"
    ),
}
