"""Input past each limit of docs/limits.md is refused, in a process with little memory to spare."""

import asyncio
import io
import json
import multiprocessing
import re
import resource
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from modelyard import ModelyardError
from modelyard.client.questions import make_judge, make_question, read_rubric
from modelyard.client.runs import read_run
from modelyard.client.submissions import make_submission, make_sweep
from modelyard.documents.calibration_data import read_calibration_data
from modelyard.documents.examples import read_examples
from modelyard.inference import sandbox
from modelyard.inference.prompts import build_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas import events
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams, Message
from modelyard.services.quantizer.plan import make_plan
from modelyard.worker import Reaction, Service, StageRoute
from tests import records
from tests.client.runs import save_run
from tests.gateway.harness import Site
from tests.inference.tiny_tokenizers import tokenizer_files
from tests.yard import Yard

SPARE_BYTES = 300 * 2**20
CPU_SECONDS = 20


def _under_caps(work, *arguments):
    """In the child: what `work` returns, or the message of its refusal."""
    if sys.platform == "linux":
        most = psutil.Process().memory_info().data + SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (most, resource.RLIM_INFINITY))
    seconds = int(time.process_time()) + CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, resource.RLIM_INFINITY))
    try:
        result = work(*arguments)
        return asyncio.run(result) if asyncio.iscoroutine(result) else result
    except ModelyardError as error:
        return error.message


@pytest.fixture(scope="module")
def capped():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda *call: child.submit(_under_caps, *call).result()


def nested(depth):
    return "[" * depth + "]" * depth


def many(item, count):
    return "[" + ",".join([item] * count) + "]"


def aliases(level):
    return "a0: &a0 {x: y}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {level % many(f'*a{n}', 9)}\n" for n in range(12)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_the_cap_holds(capped):
    with pytest.raises(MemoryError):
        capped(bytearray, 2 * SPARE_BYTES)


FILES = {
    "large.json": (json.dumps({"model_repo": "x" * 2**18}), "larger than 256 KiB"),
    "deep.json": (f'{{"a": {nested(17)}}}', "nested too deeply. The limit is 16"),
    "deeper.json": (f'{{"a": {nested(100_000)}}}', "nested too deeply"),
    "deeper.yaml": (f"a: {nested(100_000)}", "nested too deeply"),
    "deeper.toml": (f"a = {nested(100_000)}", "nested too deeply"),
    "dotted.toml": ("a." * 100_000 + "a = 1", "nested too deeply"),
    "dotted-quotes.toml": ("x = {" + '"a" . ' * 40_000 + "a = 1}", "nested too deeply"),
    "wide.json": (f'{{"a": {many("0", 10_000)}}}', "more than 10,000 values"),
    "wide.yaml": (f"a: {many('0', 100_000)}", "more than 10,000 values"),
    "laughs.yaml": (aliases("%s"), "more than 10,000 values"),
    "merges.yaml": (aliases("{<<: %s}"), "nested too deeply"),
    "pairs.yaml": (aliases("!!pairs [k: %s]"), "tag 'tag:yaml.org,2002:pairs'"),
    "circle.yaml": ("a: &a [*a]", "nested too deeply"),
    "echo.yaml": (
        f"model_name: &a {'x' * 200_000}\nmodel_repo: {many('*a', 9000)}",
        "its aliases make it larger than 256 KiB",
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_submission_file(capped, tmp_path, name):
    text, said = FILES[name]
    (tmp_path / name).write_text(text)
    assert said in capped(make_submission, tmp_path / name, {})


def test_a_yaml_alias_or_tag_in_ordinary_use_is_read(tmp_path):
    text = "model_repo: a/b\nformatter: &f {bot_template: '{message}'}\nreward_formatter: *f\n"
    (tmp_path / "a.yaml").write_text(text + "generation_params: {top_k: !!int 5}")
    submission = make_submission(tmp_path / "a.yaml", {})
    assert submission.reward_formatter == Formatter(bot_template="{message}")
    assert submission.generation_params.top_k == 5


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"model_name": "x" * 201}, "at most 200 characters"),
        ({"model_repo": "/" + "x" * 1024}, "at most 1024 characters"),
        ({"submission_id": "x" * 65}, "1 to 64"),
        ({"formatter": {"response_template": "x" * 16_385}}, "at most 16384 characters"),
        ({"formatter": {"bot_template": "{message}" * 5}}, "5 times, and the limit is 4"),
        ({"formatter": {"response_template": "{bot_name}" * 129}}, "the limit is 128"),
        ({"generation_params": {"stopping_words": ["x"] * 65}}, "at most 64 items"),
        ({"generation_params": {"stopping_words": ["x" * 257]}}, "at most 256 characters"),
        ({"generation_params": {"best_of": 17}}, "less than or equal to 16"),
    ],
)
def test_a_field_of_a_submission(capped, fields, said):
    assert said in capped(make_submission, "org/model", fields)


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ 'x' * 10**10 }}", "needs more than 512 MB"),
        ("{{ 'x' * 10**6 }}", "far more than it was given"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "2 s"),
    ],
)
def test_a_chat_template(capped, template, said):
    assert said in capped(sandbox.render, template, {})


def _tokens_of_the_longest_prompt():
    long = "words " * 2000 + "{bot_name}" * 128 + "{message}"
    history = [Message(sender="user", message="a")] * 4096
    prompt = build_prompt(
        Conversation(chat_history=history, bot_name="name " * 100),
        Formatter(bot_template=long, user_template=long),
        GenerationParams(max_input_tokens=2**15),
        ChatTokenizer(tokenizer_files()),
    )
    return len(prompt.token_ids)


def test_the_longest_template_over_the_longest_history_still_makes_a_prompt(capped):
    assert 0 < capped(_tokens_of_the_longest_prompt) <= 2**15


async def _plan(folder):
    await make_plan(str(folder), revision=None, scheme="w8a8", token="", allow_folders=True)


def _header(text):
    return len(text).to_bytes(8, "little") + text.encode()


_NINE = json.dumps({"w": {"dtype": "U8", "shape": [1] * 9, "data_offsets": [0, 1]}})
CHECKPOINTS = {
    "claimed": ("model.safetensors", lambda: (2**40).to_bytes(8, "little"), "does not start"),
    "wide": ("model.safetensors", lambda: _header(many("{}", 10**7)), "2,000,000 values"),
    "deep": ("model.safetensors", lambda: _header(nested(10**5)), "more than 32 deep"),
    "dimensions": ("model.safetensors", lambda: _header(_NINE) + b"0", "lacks a proper type"),
    "long pickle": ("pytorch_model.bin", lambda: b"\x8f" * 10**7 + b".", "500,000 steps"),
    "sparse pickle": ("pytorch_model.bin", lambda: b"Nr\0\0\0\x40.", "500,000 steps"),
    "wide config": ("config.json", lambda: many("{}", 10**7).encode(), "5,000,000 values"),
    "large config": ("config.json", lambda: bytes(2**27 + 1), "far too large"),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint(capped, tmp_path, name):
    file, content, said = CHECKPOINTS[name]
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    files = tokenizer_files() | {"config.json": json.dumps(config).encode()}
    weights = {"model.safetensors": _header("{}")} if file == "config.json" else {}
    for each, data in (files | weights | {file: content()}).items():
        (tmp_path / each).write_bytes(data)
    refusal = capped(_plan, tmp_path)
    (tmp_path / file).unlink()
    assert said in refusal
    assert file in refusal


_TURN = '{"role": "user", "content": "a"}'
DATA_FILES = {
    "wide.jsonl": (lambda: f'{{"prompt": {many("{}", 6 * 10**6)}}}', "than 10,000,000 separators"),
    "blank.txt": (lambda: "\r\n" * 2 * 10**7, "than 10,000,000 separators"),
    "cells.csv": (lambda: "prompt;a\n" + ";" * 11 * 10**6, "than 10,000,000 separators"),
    "rows.json": (lambda: many('"a"', 3 * 10**6), "more than 500,000 rows"),
    "deep.jsonl": (lambda: f'{{"prompt": {nested(10**5)}}}', "nested too deeply"),
    "turns.jsonl": (lambda: f'{{"messages": {many(_TURN, 10**5)}}}', "the limit is 4,096"),
    "row.jsonl": (lambda: json.dumps({"prompt": "x" * 2**18}), "the limit is 256 KiB"),
    "pandas.csv": (lambda: 'messages\n"' + many("'a'", 10**6) + '"', "should hold JSON"),
}


@pytest.mark.parametrize("name", DATA_FILES)
def test_a_file_of_data(capped, tmp_path, name):
    text, said = DATA_FILES[name]
    (tmp_path / name).write_text(text())
    assert said in capped(make_question, tmp_path / name, None)
    if name != "rows.json":  # which takes a second, in the same code
        assert said in capped(read_calibration_data, tmp_path / name)
    (tmp_path / name).unlink()


def _sparse(file, size):
    with file.open("wb") as opened:
        opened.truncate(size)
    return file


def _with_rubric(file):
    return make_judge("http://127.0.0.1:9/v1", rubric=read_rubric(file))


def test_a_huge_file_of_data_or_rubric_is_not_read(capped, tmp_path):
    huge = _sparse(tmp_path / "huge.txt", 2**32)
    assert "larger than 128 MiB" in capped(make_question, huge, None)
    assert "larger than 128 MiB" in capped(read_calibration_data, huge)
    assert "larger than 256 KiB" in capped(_with_rubric, huge)
    huge.write_text("x" * 16_385)
    assert "at most 16384 characters" in capped(_with_rubric, huge)


def _count_rows(file):
    return len(read_examples(file)[0])


def test_short_rows_are_not_padded_to_a_wide_header(capped, tmp_path):
    header = ",".join(["prompt", *map(str, range(10_000))])
    (file := tmp_path / "wide.csv").write_text(header + "\nHi" * 3000)
    assert capped(_count_rows, file) == 3000


def test_a_sweep(capped):
    values = {name: list(range(64)) for name in ("top_k", "best_of", "min_p", "top_p", "revision")}
    assert "1,073,741,824 submissions" in capped(make_sweep, "org/model", {"sweep": values})
    assert "the limit is 64" in capped(make_sweep, "org/model", {"sweep": {"top_k": range(10**12)}})


def _eval_losses(folder):
    run = read_run(folder)
    return [run.training_of(each).eval_loss for each in run.checkpoints], [*run.left_out.values()]


def test_a_training_runs_folder(capped, tmp_path):
    run, wide = save_run(tmp_path / "run", 1, 2, 4, 5), many("{}", 6 * 10**6)
    (run / "checkpoint-1" / "trainer_state.json").write_text(wide)
    _sparse(run / "checkpoint-2" / "trainer_state.json", 2**32)
    (run / "checkpoint-5" / "adapter_model.safetensors").write_bytes(_header(wide))
    left_out = ["adapter_model.safetensors is missing or cut short"]
    assert capped(_eval_losses, run) == ([None, None, 0.25], left_out)
    shutil.rmtree(run)


def test_a_folder_of_too_many_folders(tmp_path, monkeypatch):
    monkeypatch.setattr("modelyard.client.runs.MOST_SUBFOLDERS", 3)  # 10,000 take seconds to make
    assert len(read_run(save_run(tmp_path, 1, 2, 3)).checkpoints) == 3
    with pytest.raises(ModelyardError, match="more than 3 folders"):
        read_run(save_run(tmp_path, 4))


def test_an_adapter(capped, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    tensor = {"a" + ".base_layer" * 10**5: {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}
    (tmp_path / "adapter_model.safetensors").write_bytes(_header(json.dumps(tensor)) + b"0")
    assert "the limit is 1,024" in capped(_plan, tmp_path)
    _sparse(tmp_path / "adapter_config.json", 2**23 + 1)
    assert "the limit is 8 MiB" in capped(_plan, tmp_path)


async def _rejections(url, home, sent):
    async with Yard(url, home) as yard:
        await yard.start("reader", Service([Reaction(kind) for kind in _READ]))
        sequences = [await yard.publish(subject, body.encode()) for subject, body, _ in sent]
        await yard.drained()
        reasons = {e["rejected_sequence"]: e["reason"] for e in await yard.events(_REJECTED)}
        return [reasons.get(sequence, "") for sequence in sequences]


_READ = (events.SubmissionCreated, events.SubmissionTeardown, events.ModelProfiled)
_REJECTED = events.SubmissionRejected.subject


def test_an_event(capped, nats_server, tmp_path):
    about = '{"event_id": "e", "submission_id": "a", "profile": {"latencies": %s}}'
    sent = [
        ("submission.created", json.dumps({"model_repo": "x" * 2**16}), "the limit is 65,536"),
        ("submission.teardown", json.dumps({"reason": "x" * 2001}), "at most 2000 characters"),
        ("submission.teardown", about % nested(31), "more than 32 deep"),
        ("submission.teardown", about % nested(30_000), "more than 5,000 values"),
        ("model.profiled", about % many("{}", 300_000), "the limit is 98,304"),
        ("model.profiled", about % many("{}", 30_000), "more than 5,000 values"),
        ("model.profiled", about % many("{}", 2400), "12,000 mistakes"),
        ("model.profiled", about % nested(1000), "more than 32 deep"),
        ("model.profiled", '"' + '\\"' * 500_000, "the limit is 98,304"),
    ]
    reasons = capped(_rejections, nats_server.url, tmp_path, sent)
    for (_, _, said), reason in zip(sent, reasons, strict=True):
        assert said in reason


async def _answers(url, home, sent):
    async with Yard(url, home) as yard, Site(yard) as site:
        await site.deploy("m")
        answers = [
            await site.alice.send("POST", path, data=io.BytesIO(body.encode()))
            for path, body, _ in sent
        ]
        await site.alice.post("/models/m/chat", {"chat_history": [SAID] * 4096})
        return [f"{answer.status} {answer.text}" for answer in answers]


SAID = {"sender": "user", "message": "A line of the usual length. " * 30}


def test_a_request_body(capped, nats_server, tmp_path):
    chat, parts = "/models/m/chat", '{"model": "m", "messages": [{"role": "user", "content": %s}]}'
    sent = [
        (chat, json.dumps({"memory": "x" * 2**22}), "413 .*limit of 4,194,304 bytes"),
        (chat, json.dumps({"chat_history": [SAID] * 4097}), "400 .*at most 4096 items"),
        (chat, nested(1000), "400 .*more than 32 deep"),
        ("/v1/chat/completions", parts % many("{}", 10**6), "400 .*more than 200,000 values"),
        ("/v1/chat/completions", parts % many("{}", 99_000), "400 .*198,000 mistakes"),
        ("/v1/completions", json.dumps({"model": "m", "prompt": ["a"] * 33}), "400 .*at most 32"),
        ("/v1/models/m:predict", json.dumps({"instances": ["a"] * 33}), "400 .*at most 32"),
        *_openai_bodies(),
        *_bodies_with_data(),
    ]
    answers = capped(_answers, nats_server.url, tmp_path, sent)
    for (_, _, said), answer in zip(sent, answers, strict=True):
        assert re.match(said, answer)


def _openai_bodies():
    def chat(*more, **fields):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}, *more]} | fields
        return "/v1/chat/completions", json.dumps(body)

    tools = [{"type": "function", "function": {"name": f"f{n}"}} for n in range(129)]
    yield *chat(tools=tools), "400 .*at most 128 items"
    for arguments, said in ((many("{}", 10**6), "50,000 values"), (nested(500), "256 deep")):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        yield *chat({"role": "assistant", "tool_calls": calls}), f"400 .*{said}"
    endless = {"type": "json_object", "schema": {"type": "array", "minItems": 10**9}}
    yield *chat(response_format=endless), "400 .*to compile"


def _bodies_with_data():
    row = {"line": 1, "messages": [{"role": "user", "content": "Hi"}]}
    files = {f"f{n}": {"size": 0, "pieces": []} for n in range(501)}
    for path, body, said in (
        ("/uploads", {"files": files}, "400 .*at most 500 items"),
        ("/uploads", {"files": {"f": {"size": 10**18, "pieces": []}}}, "400 .*must list"),
        ("/calibration-data", {"texts": ["x" * 2**19]}, "413 .*limit is 512 KiB"),
        ("/comparisons", {"submission_ids": ["m"], "examples": [row] * 2001}, "400 .*most 2000"),
        ("/comparisons", {"submission_ids": ["m"] * 129}, "400 .*at most 128 items"),
        ("/sweeps", {"model_repo": "a/b", "sweep": {"top_k": [1] * 10**5}}, "400 .*limit is 64"),
    ):
        yield path, json.dumps(body), said


async def _chat(url, home, messages, characters):
    history = [Message(sender="user", message="x" * characters)] * messages
    async with Yard(url, home) as yard:
        await yard.client.chat("any", Conversation(chat_history=history))


def test_a_conversation_given_to_the_client(capped, nats_server, tmp_path):
    call = (_chat, nats_server.url, tmp_path)
    assert "4,097 messages, and the limit is 4,096" in capped(*call, 4097, 1)
    assert "characters, and the limit is 4,194,304" in capped(*call, 4000, 10**7)


async def test_a_result_too_large_for_a_record_fails_its_stage_and_the_teardown_works(yard):
    async def quantize(job):
        return records.quantized(model_revision="x" * 2**20)

    await yard.start(
        "quantizer", Service([StageRoute(events.SubmissionCreated, "quantize", quantize)])
    )
    await yard.start("deleter")
    record = await yard.client.submit("org/model", wait=True)
    assert (record.error.code, record.run_of("quantize").attempts) == ("result_too_large", 1)
    assert (await yard.client.teardown(record.submission_id, wait=True)).status == "torndown"


async def test_the_largest_submission_fits_into_a_record_at_its_fullest(yard):
    formatter = Formatter(memory_template='"' * 16_000, prompt_template='"' * 16_000)
    record = records.after(
        records.pending(formatter=formatter),
        records.quantized(formatter=formatter),
        records.ready(),
        records.checked(),
    )
    results = 5 * events.MAX_EVENT_BYTES  # stress, profile and score, and the last in the outbox
    assert len(record.model_dump_json()) + results < yard.state.link.nats.max_payload


async def test_a_value_too_large_for_nats_is_refused_and_the_connection_lives(yard):
    record = records.pending()
    room = yard.state.link.nats.max_payload - len(record.model_dump_json())
    with pytest.raises(ModelyardError, match="in the bucket modelyard_records would have 1,048"):
        await yard.state.records.create(record.model_copy(update={"status_reason": "x" * room}))
    with pytest.raises(ModelyardError, match="max_payload"):
        await yard.state.events.append("model.scored", bytes(2**20), message_id="a")
    assert await yard.state.records.create(record) == record
