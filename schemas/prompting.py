"""How a submission turns a conversation into a prompt, and samples its reply."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from modelyard.schemas.templates import placeholders

MOST_MESSAGES = 4096
MOST_CHARACTERS = 4 * 2**20

_NAMES = ("bot_name", "user_name")
_MOST_REPEATS = {"bot_name": 128, "user_name": 128, "memory": 4, "prompt": 4, "message": 4}


def _repeats_little(template: str) -> str:
    for name, most in _MOST_REPEATS.items():
        if (count := template.count(f"{{{name}}}")) > most:
            raise ValueError(f"has {{{name}}} {count:,} times, and the limit is {most}")
    return template


_Template = Annotated[str, Field(max_length=16_384), AfterValidator(_repeats_little)]
_MessageTemplate = Annotated[
    _Template, placeholders(allowed=(*_NAMES, "message"), required="message")
]


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


_Whole = Annotated[int, BeforeValidator(_not_boolean)]
_Real = Annotated[float, BeforeValidator(_not_boolean)]

Preset = Literal["chaiverse", "assistant"]

LIGHT_DEFAULTS = {"max_input_tokens": 256, "max_output_tokens": 32, "best_of": 2}
"""What replaces Chaiverse's defaults on one machine with no GPU."""

_ASSISTANT = {"stopping_words": [], "best_of": 1, "top_k": 50}  # transformers' own top_k
_ASSISTANT_LENGTHS = {"max_input_tokens": 4096, "max_output_tokens": 4096}
_LIGHT_ASSISTANT_LENGTHS = {"max_input_tokens": 1536, "max_output_tokens": 512}
_IN_GENERATION_CONFIG = (
    *("temperature", "top_p", "min_p", "top_k"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
RECOMMENDED_KEYS = (*_IN_GENERATION_CONFIG, "do_sample", "stop_strings")
"""What the preset `assistant` takes from a generation_config.json."""


class Formatter(BaseModel):
    """The five templates. The prompt is memory, prompt, each message, then response.

    The defaults are the Pygmalion format.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    memory_template: Annotated[_Template, placeholders(allowed=(*_NAMES, "memory"))] = (
        "{bot_name}'s Persona: {memory}\n####\n"
    )
    prompt_template: Annotated[_Template, placeholders(allowed=(*_NAMES, "prompt"))] = (
        "{prompt}\n<START>\n"
    )
    bot_template: _MessageTemplate = "{bot_name}: {message}\n"
    user_template: _MessageTemplate = "{user_name}: {message}\n"
    response_template: Annotated[_Template, placeholders(allowed=_NAMES)] = "{bot_name}:"
    truncate_by_message: bool = False
    """Whether the oldest message that does not fit is dropped whole, and not cut."""

    def between_turns(self, bot_name: str, user_name: str) -> str:
        """The text from the end of the bot's message to the start of the user's next."""
        names = {"bot_name": bot_name, "user_name": user_name, "message": "\0"}
        bot, user = self.bot_template.format_map(names), self.user_template.format_map(names)
        return bot.rpartition("\0")[2] + user.partition("\0")[0]


class GenerationParams(BaseModel):
    """Sampling parameters, with Chaiverse's names and defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: _Real = Field(default=1.0, ge=0)
    """Below 0.00001 is greedy. vLLM refuses more than 2."""
    top_p: _Real = Field(default=1.0, gt=0, le=1)
    min_p: _Real = Field(default=0.0, ge=0, le=1)
    top_k: _Whole = Field(default=40, ge=-1, description="0 or -1 turns it off.")
    presence_penalty: _Real = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: _Real = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: _Real = Field(default=1.0, gt=0)
    stopping_words: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        default=["\n"], max_length=64
    )
    max_input_tokens: _Whole = Field(default=1024, ge=1)
    max_output_tokens: _Whole = Field(default=64, ge=1)
    best_of: _Whole = Field(default=8, ge=1, le=16)
    """How many samples a reply is chosen from."""

    @classmethod
    def recommended_by(cls, generation_config: Mapping[str, Any]) -> Self:
        """The sampling of a model's generation_config.json. Raises ValidationError."""
        given = {name: generation_config.get(name) for name in _IN_GENERATION_CONFIG}
        if generation_config.get("do_sample") is False:
            given["temperature"] = 0
        stops = generation_config.get("stop_strings") or None
        given["stopping_words"] = [stops] if isinstance(stops, str) else stops
        return cls(**{name: value for name, value in given.items() if value is not None})

    def resolved(
        self,
        *,
        light: bool,
        context_length: int | None = None,
        preset: Preset = "chaiverse",
        recommended: "GenerationParams | None" = None,
    ) -> Self:
        """The parameters to use: what was set stays, and defaults shrink to machine and model.

        Only the preset `assistant` takes what the model has `recommended`.
        Raises ValueError if what was set does not fit the model's context.
        """
        chosen = self.model_dump(exclude_unset=True)
        defaults: dict[str, Any] = LIGHT_DEFAULTS if light else {}
        if preset == "assistant":
            lengths = _LIGHT_ASSISTANT_LENGTHS if light else _ASSISTANT_LENGTHS
            sampling = recommended.model_dump(exclude_unset=True) if recommended else {}
            defaults = _ASSISTANT | lengths | sampling
        values = self.model_dump() | defaults | chosen
        tokens_in, tokens_out = values["max_input_tokens"], values["max_output_tokens"]
        if context_length is not None and tokens_in + tokens_out > context_length:
            if "max_output_tokens" not in chosen:
                room = context_length - chosen.get("max_input_tokens", context_length * 3 // 4)
                tokens_out = max(1, min(tokens_out, room))
            if "max_input_tokens" not in chosen:
                tokens_in = max(1, min(tokens_in, context_length - tokens_out))
            if tokens_in + tokens_out > context_length:
                names = ("max_input_tokens", "max_output_tokens")
                given = " plus ".join(f"{n} ({chosen[n]})" for n in names if n in chosen)
                raise ValueError(
                    f"A prompt and its reply must fit the model's context of {context_length} "
                    f"tokens. Lower {given or 'them'}."
                )
        return type(self)(
            **values | {"max_input_tokens": tokens_in, "max_output_tokens": tokens_out}
        )


class Message(BaseModel, frozen=True):
    sender: str
    """`user`, or the conversation's `user_name`, for the user; anything else is the bot."""
    message: str


class Conversation(BaseModel, frozen=True):
    """What a reply is asked for, in the fields of Chaiverse's chat route."""

    memory: str = ""
    """The bot's persona."""
    prompt: str = ""
    """The scene."""
    chat_history: list[Message] = []
    """Each a `sender` and a `message`, the oldest first."""
    bot_name: str = "Bot"
    user_name: str = "You"

    def excess(self) -> str | None:
        """Why it is too large to answer, if it is."""
        if (count := len(self.chat_history)) > MOST_MESSAGES:
            limit = f"{count:,} messages, and the limit is {MOST_MESSAGES:,}"
        else:
            texts = (self.memory, self.prompt, self.bot_name, self.user_name)
            said = (len(each.sender) + len(each.message) for each in self.chat_history)
            if (count := sum(map(len, texts)) + sum(said)) <= MOST_CHARACTERS:
                return None
            limit = f"{count:,} characters, and the limit is {MOST_CHARACTERS:,}"
        return f"The conversation has {limit}. Send only its end."
