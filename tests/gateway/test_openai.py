"""OpenAI's routes, with a stand-in that says what each test needs."""

import json

import openai
import pytest

from modelyard.schemas.prompting import Formatter
from modelyard.schemas.service import ServiceFacts
from modelyard.stores.opening import open_store
from tests import records
from tests.gateway.harness import HELLO
from tests.inference.tiny_tokenizers import CHATML, SPECIAL, tiny_tokenizer, tokenizer_files
from tests.vllm_standin import Sample

# OpenAI's client warns at each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "Hi"}]
CONTEXT = 1500
THINKS = CHATML.replace("m.content | trim", "m.content.split('</think>')[-1] | trim") + (
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
TAGGED_CALLS = CHATML.replace(
    "<|im_end|>",
    "{% for call in m.tool_calls or [] %}<call><name={{ call.function.name }}>"
    "{% for key, value in call.function.arguments.items() %}<arg={{ key }}>{{ value }}</arg>"
    "{% endfor %}</call>{% endfor %}<|im_end|>",
).replace("{{ bos_token }}", "{{ bos_token }}{{ tools | tojson if tools }}")
ADD = {
    "type": "object",
    "properties": {"to": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["count"],
}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": ADD}},
    {"type": "function", "function": {"name": "add_all"}},
]


@pytest.fixture
async def client(site):
    url = f"{site.url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=site.bob.key, max_retries=0) as client:
        yield client


@pytest.fixture
def deploy(site):
    """A model with Chaiverse's defaults, but for what is `chosen`. Replies are given in turn."""

    async def deploy(*replies, template=CHATML, chosen=None, formatter=None, **changes):
        service = ServiceFacts(name="m", engine="vllm", device="cpu", context=CONTEXT)
        server = await site.deploy(
            "m",
            reply=lambda number, _: replies[number % len(replies)],
            params={"stopping_words": ["\n"], "max_input_tokens": 256} | (chosen or {}),
            generation_params=chosen or {},
            formatter=formatter,
            changes={"service": service, **changes},
        )
        server.special_tokens = SPECIAL
        async with open_store(site.yard.settings, site.yard.state.installation) as store:
            for name, data in tokenizer_files(template=template).items():
                await store.write(records.ARTIFACT.key, name, data)
        return server

    return deploy


async def both(client, **asked):
    """The whole answer, once the streamed one is seen to say the same."""
    asked = {"model": "m", "messages": HI} | asked
    whole = await client.chat.completions.create(**asked)
    chunks = [chunk async for chunk in await client.chat.completions.create(**asked, stream=True)]
    [choice], deltas = whole.choices, [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == (choice.message.content or "")
    for name in ("reasoning", "reasoning_content"):
        streamed = "".join(getattr(delta, name, "") for delta in deltas)
        assert streamed == getattr(choice.message, name, "")
    assert [(c.index, c.function.name) for delta in deltas for c in delta.tool_calls or []] == list(
        enumerate(call.function.name for call in choice.message.tool_calls or [])
    )
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason
    assert chunks[-1].model_extra == whole.model_extra
    return whole


def prompt_of(sent):
    return tiny_tokenizer().decode(sent["prompt"])


def calls_of(answer):
    calls = answer.choices[0].message.tool_calls
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


async def test_defaults_that_nobody_chose_limit_only_chaiverses_routes(site, client, deploy):
    server = await deploy("One.\n\nTwo." + " More." * 100)
    long = "a b " * 200
    answer = await both(client, messages=[{"role": "user", "content": long}])
    assert (answer.choices[0].message.content.count("More"), answer.model_extra) == (100, {})
    sent = server.requests[0]
    assert (sent["n"], sent["top_k"], len(sent["prompt"]) + sent["max_tokens"]) == (1, 0, CONTEXT)
    assert long.strip() in prompt_of(sent)

    history = {"chat_history": [{"sender": "user", "message": long}]}
    assert (await site.bob.post("/models/m/chat", history))["model_output"] == "One."
    sent = server.requests[-1]
    assert (sent["n"], sent["top_k"], len(sent["prompt"]), sent["max_tokens"]) == (2, 40, 256, 64)


@pytest.mark.parametrize(
    ("chosen", "content", "note"),
    [
        ({"max_output_tokens": 3}, "One two.", "submission's max_output_tokens, 3"),
        ({"stopping_words": ["two"]}, "One", "cut at 'two', one of the submission's"),
        ({"max_input_tokens": 40}, "One two.\nThree.", "40 tokens"),
    ],
)
async def test_what_the_submitter_chose_applies_and_is_told(client, deploy, chosen, content, note):
    await deploy("One two.\nThree.", chosen=chosen)
    answer = await both(client, messages=[{"role": "user", "content": "a b " * 50}], max_tokens=500)
    assert answer.choices[0].message.content == content
    assert [note in each for each in answer.notes] == [True]


async def test_a_cut_that_the_caller_asked_for_needs_no_note(client, deploy):
    await deploy("One two three.", chosen={"stopping_words": ["two"]})
    assert (await both(client, stop="three")).model_extra == {}
    assert (await both(client, max_tokens=1)).model_extra == {}


async def test_a_record_of_the_first_release_keeps_its_limits(client, deploy):
    server = await deploy("One.\nTwo.", preset=None)
    answer = await both(client, messages=[{"role": "user", "content": "a b " * 2000}])
    sent = server.requests[0]
    assert (answer.choices[0].message.content, sent["max_tokens"], sent["n"]) == ("One.", 64, 2)
    assert len(sent["prompt"]) <= 256


async def test_the_context_cuts_a_reply_with_a_note_and_refuses_a_prompt(client, deploy):
    server = await deploy("word " * CONTEXT)
    answer = await both(client, max_tokens=10**6)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (CONTEXT, "length")
    assert f"the context of {CONTEXT} ends" in answer.notes[0]
    text = await client.completions.create(model="m", prompt=[7] * (CONTEXT - 5), max_tokens=9)
    assert text.notes == [f"The reply was cut at 5 tokens, where the context of {CONTEXT} ends."]

    server.requests.clear()
    too_long = rf"context_length_exceeded|The prompt has \d{{4}} tokens.* is {CONTEXT} tokens"
    with pytest.raises(openai.BadRequestError, match=too_long) as refused:
        await both(client, messages=[{"role": "user", "content": "a b " * CONTEXT}])
    assert (refused.value.code, f"is {CONTEXT} tokens" in refused.value.message) == (
        "context_length_exceeded",
        True,
    )
    with pytest.raises(openai.BadRequestError, match=f"has {CONTEXT} tokens"):
        await client.completions.create(model="m", prompt=[7] * CONTEXT)
    assert not server.requests


async def test_a_long_reply_times_out_only_when_the_server_falls_silent(site, deploy):
    server = await deploy("a b c d e f g h i j k l")
    bob = site.bob.at((await site.start_gateway(request_timeout_seconds=2))[0])
    server.token_latency = 0.2
    await bob.post("/v1/chat/completions", {"model": "m", "messages": HI})
    server.token_latency = 60
    answer = await bob.send("POST", "/v1/chat/completions", {"model": "m", "messages": HI})
    assert answer.refusal == (504, "service_timeout")


@pytest.mark.parametrize(
    ("formatter", "reply"),
    [
        (Formatter(), "One.\nTwo.\nYou: Three."),
        (Formatter(bot_template="{message}<|im_end|>\n"), "One.\nTwo.<|im_end|>Three."),
    ],
)
async def test_a_formatters_reply_ends_with_its_turn(client, deploy, formatter, reply):
    await deploy(reply, formatter=formatter)
    answer = await both(client)
    assert (answer.choices[0].message.content, answer.model_extra) == ("One.\nTwo.", {})


async def test_a_reply_ends_at_the_templates_end_of_turn(client, deploy):
    await deploy("Good morning<|im_end|> and on it goes</s>")
    assert (await both(client)).choices[0].message.content == "Good morning"


async def test_a_continued_message_keeps_its_space(client, deploy):
    server = await deploy(" a pear.")
    messages = [*HI, {"role": "assistant", "content": "I like"}]
    answer = await both(client, messages=messages, extra_body={"continue_final_message": True})
    assert answer.choices[0].message.content == " a pear."
    assert prompt_of(server.requests[0]).endswith("assistant\nI like")


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (THINKS, "<think>\nA line.\nSTOP </thing>\n</think>\n\nGood day. STOP Not this."),
        (THINKS + "<think>\n", "A line.\nSTOP </thing>\n</think>\n\nGood day. STOP Not this."),
    ],
    ids=["the model opens it", "the prompt opens it"],
)
async def test_reasoning_comes_apart_and_stop_words_see_the_answer(client, deploy, template, reply):
    await deploy(reply, template=template)
    answer = await both(client, stop=["\n", "STOP"], logprobs=True)
    [choice] = answer.choices
    assert (choice.message.reasoning, choice.message.content) == (
        "A line.\nSTOP </thing>",
        "Good day.",
    )
    assert [each.token for each in choice.logprobs.content] == ["Good", " day", ".", " STOP"]
    assert answer.usage.completion_tokens > 15


async def test_chaiverses_route_and_best_of_see_the_answer_only(site, deploy):
    samples = [
        Sample("<think>\nHm.</think>Worse.", -2),
        Sample("<think>\nAh.</think>\nBest.\nNo", -1),
    ]
    await deploy(samples, template=THINKS)
    answer = await site.bob.post("/models/m/chat", HELLO)
    assert (answer["model_output"], answer["reasoning"]) == ("Best.", "Ah.")


async def test_thinking_can_be_turned_off_or_left_out_by_the_model(client, deploy):
    server = await deploy("<b>Bold</b>", template=THINKS)
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    for more in (off, {}):
        assert (await both(client, extra_body=more)).choices[0].message.content == "<b>Bold</b>"
    assert prompt_of(server.requests[0]).endswith("<think></think>")


async def test_a_budget_that_ends_inside_the_thinking_says_so(site, client, deploy):
    await deploy("<think>" + " hm so" * 100, template=THINKS)
    answer = await both(client, max_tokens=9)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("", "length")
    assert "while the model was thinking" in answer.notes[0]
    assert (await site.bob.post("/models/m/chat", HELLO))["notes"] == answer.notes


async def test_a_battle_shows_answers_only_and_needs_them(site, deploy):
    await site.deploy("other", reply="Plain.")
    server = await deploy("<think>Hm.</think>Thought out.", template=THINKS)
    battle = await site.vera.post("/battles", HELLO)
    assert {battle["reply_a"], battle["reply_b"]} == {"Plain.", "Thought out."}
    server.reply = "<think>" + " hm so" * 100
    assert (await site.vera.send("POST", "/battles", HELLO)).refusal == (502, "no_battle")


async def test_a_schema_holds_the_answer_and_not_the_reasoning(client, deploy):
    server = await deploy("<think>\nHm.\n</think>\n\nWell, I", '{"count": 2}', template=THINKS)
    form = {"type": "json_schema", "json_schema": {"name": "sum", "schema": ADD}}
    said = (await both(client, response_format=form)).choices[0].message
    assert (said.reasoning, said.content) == ("Hm.", '{"count": 2}')
    free, held = server.requests[:2]
    assert "structured_outputs" not in free
    assert held["structured_outputs"]["json"].items() >= ADD.items()
    assert prompt_of(held) == prompt_of(free) + "<think>\nHm.\n</think>\n\n"


async def test_a_schema_that_would_crash_vllm_never_reaches_it(client, deploy):
    server = await deploy("1")
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(20_000)} | {"d20000": {}}
    form = {
        "type": "json_schema",
        "json_schema": {"schema": {"$ref": "#/$defs/d0", "$defs": chain}},
    }
    with pytest.raises(openai.BadRequestError, match="nested too deeply"):
        await both(client, response_format=form)
    assert not server.requests


async def test_the_model_decides_whether_to_call_and_how_often(client, deploy):
    script = ["Sure.\n<tool_call>", 'add"', '{"count": 2}', "\n<tool_call>", 'add_all"', "{}", ""]
    server = await deploy(*script)
    answer = await both(client, tools=TOOLS)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
        "Sure.",
        "tool_calls",
    )
    assert calls_of(answer) == [("add", {"count": 2}), ("add_all", {})]
    free, name, arguments = (sent.get("structured_outputs") for sent in server.requests[:3])
    assert (free, name) == (None, {"choice": ['add"', 'add_all"']})
    assert arguments["json"].items() >= (ADD | {"additionalProperties": False}).items()
    assert prompt_of(server.requests[5]).endswith(
        'Sure.\n<tool_call>\n{"name": "add", "arguments": {"count": 2}}\n</tool_call>\n'
        '<tool_call>\n{"name": "add_all", "arguments": '
    )

    server.reply = "No need."
    [choice] = (await both(client, tools=TOOLS)).choices
    assert (choice.message.content, choice.finish_reason) == ("No need.", "stop")


async def test_a_call_that_runs_out_of_tokens_is_not_half_given(client, deploy):
    await deploy('{"to": "' + "far " * 200)
    answer = await both(client, tools=TOOLS[:1], tool_choice="required", max_tokens=80)
    [choice] = answer.choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")
    assert "within a tool call" in answer.notes[-1]


async def test_json_is_never_cut_at_a_stop_word_or_given_half(client, deploy):
    server = await deploy('{"a": 1, "b": 2}', chosen={"stopping_words": [","]})
    form = {"type": "json_object", "schema": ADD}
    answer = await both(client, response_format=form)
    assert answer.choices[0].message.content == '{"a": 1, "b": 2}'
    assert "Stop words were not applied" in answer.notes[0]
    assert server.requests[0]["structured_outputs"]["json"]["required"] == ["count"]
    server.reply = '{"a": "<|im_end|>"}'
    with pytest.raises(openai.BadRequestError, match="inside its JSON"):
        await both(client, response_format=form)


async def test_a_keyword_that_no_grammar_holds_is_refused_only_in_a_strict_tool(client, deploy):
    await deploy("No need.")
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    function = {"name": "tag", "parameters": schema}
    await both(client, tools=[{"type": "function", "function": function}])
    strict = {"type": "function", "function": function | {"strict": True}}
    with pytest.raises(openai.BadRequestError, match=r"the tool tag cannot.*uniqueItems"):
        await both(client, tools=[*TOOLS, strict])


async def test_a_developers_message_is_the_systems_for_a_template_without_the_role(client, deploy):
    server = await deploy("Hi")
    await both(client, messages=[{"role": "developer", "content": "Be brief."}, *HI])
    assert "<|im_start|>system\nBe brief." in prompt_of(server.requests[0])


async def test_thinking_in_plain_text_is_parted_though_no_template_names_it(client, deploy):
    await deploy("<think>\nEasy</think>\n\nGood day.")
    said = (await both(client)).choices[0].message
    assert (said.reasoning, said.content) == ("Easy", "Good day.")


async def test_special_tokens_stay_out_of_a_thinking_models_answer(client, deploy):
    await deploy("<think>Hm</think>Good<|user|> day.", template=THINKS)
    assert (await both(client)).choices[0].message.content == "Good day."


async def test_a_turn_that_ends_inside_the_thinking_says_so(client, deploy):
    await deploy("Good day.", template=THINKS + "<think>")
    assert "without closing its thinking" in (await both(client)).notes[0]


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        (
            ["<arg=", "to>", "12</arg>", "<arg=", "count>", "12</arg>", "</call>"],
            {"to": "12", "count": 12},
        ),
        (["<arg=", "colour>", '{"count": 1}'], {"count": 1}),
    ],
    ids=["in its own tags", "under the grammar if those are wrong"],
)
async def test_arguments_are_written_in_the_templates_syntax(client, deploy, script, arguments):
    await deploy(*script, template=TAGGED_CALLS)
    named = {"type": "function", "function": {"name": "add"}}
    assert calls_of(await both(client, tools=TOOLS, tool_choice=named)) == [("add", arguments)]


async def test_tools_reach_the_template_as_they_were_given(client, deploy):
    server = await deploy("Done.", template=TAGGED_CALLS)
    tools = [{"function": {"parameters": ADD, "name": "add", "more": 1}, "type": "function"}]
    call = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"count": 2}'}}
    result = {"role": "tool", "tool_call_id": "a", "content": "4"}
    await both(
        client, tools=tools, messages=[*HI, {"role": "assistant", "tool_calls": [call]}, result]
    )
    prompt = prompt_of(server.requests[0])
    assert prompt.startswith(f"<s>{json.dumps(tools)}")
    assert "<name=add><arg=count>2</arg></call><|im_end|>\n<|im_start|>tool\n4" in prompt


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("chat/", {"functions": [{"name": "f"}], "typical_p": 0.5}, "functions, typical_p are not"),
        ("chat/", {"echo": True}, "echo is not"),
        ("chat/", {"guided_json": {}}, "guided_json"),
        ("chat/", {"top_logprobs": 2}, "top_logprobs needs"),
        ("chat/", {"tool_choice": "required"}, "tool_choice"),
        ("chat/", {"tools": TOOLS, "ignore_eos": True}, "ignore_eos"),
        ("chat/", {"tools": TOOLS * 2}, "same name"),
        ("chat/", {"chat_template": "{{ 1 }}"}, "template"),
        ("chat/", {"response_format": {"type": "json_schema"}}, "json_schema"),
        ("chat/", {"messages": [{"role": "assistant", "prefix": True}]}, "prefix"),
        ("chat/", {"tools": TOOLS, "stop_token_ids": [9]}, "stop_token_ids"),
        *(
            (
                "chat/",
                {"tools": [{"type": "function", "function": {"name": "f", "parameters": bad}}]},
                "the tool f",
            )
            for bad in ({"properties": ["on"]}, {"required": True}, {"type": "str"})
        ),
        ("", {"response_format": {"type": "json_object"}, "min_tokens": 9}, "min_tokens"),
        (
            "",
            {"prompt": [[7] * 1000] * 4, "echo": True, "logprobs": 20, "n": 16},
            "1,344,000 scores",
        ),
        ("", {"suffix": "end"}, "suffix"),
        ("", {"best_of": 4}, "best_of"),
        ("", {"tools": TOOLS}, "tools"),
        ("", {"max_tokens": 0}, "only with echo"),
        ("", {"echo": True, "stop": list("abcde")}, "With echo"),
    ],
)
async def test_a_field_that_cannot_be_honoured_is_refused_by_name(
    site, deploy, path, fields, named
):
    await deploy("Hi")
    body = {"model": "m"} | ({"messages": HI} if path else {"prompt": "Hi"}) | fields
    answer = await site.bob.send("POST", f"/v1/{path}completions", body)
    assert answer.refusal == (400, "bad_request")
    assert named in answer.message


async def test_a_field_that_asks_for_nothing_passes_and_an_unknown_one_is_told(client, deploy):
    await deploy("Hi")
    more = {"user": "ann", "typical_p": 1, "suffix": None, "best_of": 1, "temprature": 2}
    assert (await both(client, extra_body=more)).notes == [
        "Unknown fields were ignored: temprature."
    ]


async def test_tokenizing_gives_what_the_model_is_sent(site, client, deploy):
    server = await deploy("Hi")
    chat = await site.bob.post(
        "/tokenize", {"model": "m", "messages": HI, "tools": None, "add_special_tokens": False}
    )
    text = {"model": "m", "prompt": "Hello<|im_end|>", "return_token_strs": True}
    with_bos = await site.bob.post("/tokenize", text)
    bare = await site.bob.post("/tokenize", text | {"add_special_tokens": False})
    assert not server.requests
    await both(client)
    assert (chat["tokens"], chat["max_model_len"]) == (server.requests[0]["prompt"], CONTEXT)
    assert (with_bos["tokens"], bare["token_strs"][-1]) == ([1, *bare["tokens"]], "<|im_end|>")
    back = await site.bob.post("/detokenize", {"model": "m", "tokens": bare["tokens"]})
    assert back == {"prompt": text["prompt"]}
    beyond = await site.bob.send("POST", "/detokenize", {"model": "m", "tokens": [10**6]})
    assert beyond.refusal == (400, "bad_request")


async def test_only_listed_origins_may_call_from_a_page(site):
    listed = site.nobody.at(
        (await site.start_gateway(cors_origins=["https://App.example:443/"]))[0]
    )

    async def allowed(caller, method, origin):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        answer = await caller.send(method, "/v1/chat/completions", headers=headers)
        names = ("Access-Control-Allow-Origin", "Access-Control-Allow-Headers")
        return answer.status, *map(answer.headers.get, names)

    app = "https://app.example"
    assert await allowed(listed, "OPTIONS", app) == (204, app, "authorization")
    assert await allowed(listed, "POST", app) == (401, app, None)
    assert await allowed(listed, "OPTIONS", f"{app}.org") == (405, None, None)
    assert await allowed(site.nobody, "OPTIONS", app) == (405, None, None)
