from modelyard.cli.record_view import show_record
from modelyard.schemas import events
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.score import Score, UnfitReply
from tests.inference.tiny_tokenizers import tokenizer_json
from tests.records import after, deployed, failure
from tests.schemas.test_evaluation import PROFILED, REPLICA_READY, evaluating
from tests.stack_process import Home
from tests.vllm_standin import VllmStandin

BRIEF = ("--input-tokens=20", "--output-tokens=2", "--max-concurrency=2", "--seconds=60")


async def test_any_server_is_profiled_without_a_stack_or_a_tokenizer(tmp_path):
    async with VllmStandin(name="m", latency=0.02) as server:
        url = f"{server.endpoint}/v1/"
        result = await Home(tmp_path).run("profile", url, "--model=m", "--slo=30", "--json", *BRIEF)
    assert [level["batch_size"] for level in result.json["latencies"]] == [1, 2]
    assert all(level["latency_mean"] >= 0.02 for level in result.json["latencies"])
    assert (result.json["throughput_at_slo"], result.json["notes"]) == (None, [])
    assert "the most allowed" in result.json["throughput_at_slo_reason"]
    assert "Concurrency 2" in result.stderr


async def test_slo_only_stops_at_its_target_and_says_why_there_is_no_other_figure(tmp_path):
    async with VllmStandin(latency=0.02) as server:
        arguments = "profile", server.endpoint, "--model=m", "--slo=0.01", "--slo-only", *BRIEF
        result = await Home(tmp_path).run(*arguments)
    assert "3.7 s. Only the target of 0.01 s was sought" in " ".join(result.stdout.split())
    assert "Concurrency 2" not in result.stderr


async def test_the_curve_is_a_table_and_a_tokenizer_gives_token_ids(tmp_path):
    (file := tmp_path / "tokenizer.json").write_text(tokenizer_json(), encoding="utf-8-sig")
    async with VllmStandin() as server:
        arguments = "profile", server.endpoint, "--model=m", "--tokenizer", file, *BRIEF
        *_, header, one, two = (await Home(tmp_path).run(*arguments)).stdout.splitlines()
    assert ("req/s" in header, one.split()[0], two.split()[0]) == (True, "1", "2")
    assert {type(body["prompt"]) for body in server.requests} == {list}


async def test_a_server_that_is_down_is_one_sentence(tmp_path):
    async with VllmStandin() as server:
        await server.stop()
    result = await Home(tmp_path).run("profile", server.endpoint, "--model=m", status=1)
    assert f"cannot be reached at {server.endpoint}" in result.stderr


def test_a_record_shows_its_curve_and_its_score(capsys):
    worst = UnfitReply(kind="k", message="", reply="[b]Rude\x1b", risk=1, categories=("cruelty",))
    score = Score(score=0.9, interval=(0.8, 0.96), count=60, judge="j", worst=[worst])
    scored = events.ModelScored(generation=1, family_friendly=score)
    show_record(after(evaluating(), REPLICA_READY, PROFILED, scored), as_json=False)
    shown = capsys.readouterr().out
    assert "1.20 requests/s at a mean latency of 3.7 s" in shown
    assert "0.90, 95% interval 0.80 to 0.96" in shown
    assert "[b]Rude\ufffd (cruelty)" in shown
    assert shown.splitlines()[-1].split()[:4] == ["10", "1.20", "-", "8.30"]


def test_a_record_shows_its_name_and_its_pin(capsys):
    show_record(with_fields(deployed(model_name="Chatty"), pinned=True), as_json=False)
    shown = " ".join(capsys.readouterr().out.split())
    assert "name Chatty" in shown
    assert "pinned" in shown


def test_a_record_shows_both_failures_and_how_to_retry(capsys):
    record = after(evaluating(), REPLICA_READY, failure("profile"), failure("score"))
    show_record(record, as_json=False)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("at profile)", "at score)", "modelyard retry"))
