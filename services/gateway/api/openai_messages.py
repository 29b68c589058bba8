"""What a chat request of OpenAI's says: its messages, its tools, and the form of its reply."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from modelyard.inference.messages import Chat
from modelyard.inference.reshaping import developer_as_system
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.extent import check_extent
from modelyard.schemas.prompting import MOST_MESSAGES, Conversation, Message

MOST_TOOLS = 128

_MOST_ARGUMENT_VALUES, _DEEPEST_ARGUMENTS = 50_000, 256
_UNSUPPORTED = {"function_call", "audio", "refusal", "prefix", "images"}


def _parsed(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments or {}
    check_extent(arguments, _MOST_ARGUMENT_VALUES, _DEEPEST_ARGUMENTS)
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        raise ValueError("must be a JSON object, as text") from None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class CalledFunction(BaseModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed, json_schema_input_type=str)] = (
        Field(default_factory=dict)
    )


class EarlierCall(BaseModel):
    id: str | None = None
    type: Annotated[Literal["function"], BeforeValidator(lambda it: it or "function")] = "function"
    function: CalledFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] = []
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_nothing_that_would_be_lost(cls, given: Any) -> Any:
        for name in _UNSUPPORTED.intersection(given) if isinstance(given, dict) else ():
            if given[name]:
                raise ValueError(f"{name} is not supported in a message. Leave it out")
        return given

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart] | None)
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content or []

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content)

    def for_a_template(self) -> dict[str, Any]:
        said = {"role": self.role, "content": self.text}
        if more := {name for name in self.model_fields_set - said.keys() if getattr(self, name)}:
            return said | self.model_dump(include=more, exclude_none=True)
        return said


class Function(BaseModel):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """It takes no argument that it does not list, unless it says so. Unless it is `strict`,
        a keyword that no grammar can enforce is passed over."""
        schema = self.parameters or {"properties": {}}
        usual = {"type": "object", "additionalProperties": "properties" not in schema}
        return usual | schema | {"x-guidance": {"lenient": not self.strict}}


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class NamedFunction(BaseModel):
    name: str


class NamedTool(BaseModel):
    type: Literal["function"]
    function: NamedFunction


class JsonSchema(BaseModel):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(
        None, alias="schema", description="As llama.cpp takes it."
    )

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("takes json_schema with the type json_schema, and only then")
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        if schema := self.json_schema.schema_ if self.json_schema else self.schema_:
            return schema | {"x-guidance": {}}
        return None if self.type == "text" else {"type": "object", "additionalProperties": True}


class Messages(BaseModel):
    """All that a chat's prompt is made from."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    documents: list[dict[str, Any]] = []
    chat_template: str | None = Field(None, description="The name of one of the model's templates.")
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = Field(None, description="Passed to the template.")
    continue_final_message: bool = False
    add_generation_prompt: bool | None = Field(None, description="True unless that continues.")
    _tools_as_given: list[dict[str, Any]] = []

    @model_validator(mode="wrap")
    @classmethod
    def _keeps_the_tools(cls, given: Any, validate: Any) -> Any:
        """A template prints them, so the order of their keys is part of the prompt."""
        if isinstance(given, dict):
            given = {name: value for name, value in given.items() if value is not None}
        body = validate(given)
        body._tools_as_given = given["tools"] if body.tools else []
        return body

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise ValueError("Two of the tools have the same name")
        return self

    def chat(self, tokenizer: ChatTokenizer) -> Chat:
        """`developer` is OpenAI's newer word for `system`, which most models have never seen."""
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        opens = self.add_generation_prompt
        chat = Chat(
            messages=[message.for_a_template() for message in self.messages],
            tools=self._tools_as_given or None,
            documents=self.documents or None,
            variables=effort | self.chat_template_kwargs,
            template=self.chat_template,
            add_generation_prompt=not self.continue_final_message if opens is None else opens,
            continue_final_message=self.continue_final_message,
        )
        template = tokenizer.template_for(chat)
        return chat if template and "developer" in template.source else developer_as_system(chat)

    def conversation(self) -> Conversation:
        """As a reward model reads it."""
        senders = {"user": "user", "tool": "user", "assistant": "bot"}
        return Conversation(
            memory="\n\n".join(said.text for said in self.messages if said.role not in senders),
            chat_history=[
                Message(sender=senders[said.role], message=said.text)
                for said in self.messages
                if said.role in senders
            ],
        )
