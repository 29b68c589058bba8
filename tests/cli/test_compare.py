"""`modelyard compare` as a fine-tuner runs it."""

import json

import peft
import pytest
import torch
import transformers

from benchmarks.compare.training import labelled
from tests.scorer.contest import Contest
from tests.stack_process import Home
from tests.tiny_models import build_adapter, build_model

TALKS = [
    [
        {"role": "user", "content": f"Count to {n}."},
        {"role": "assistant", "content": "one " * n + "."},
    ]
    for n in range(1, 7)
]


def loss_by_transformers(model, tokenizer):
    batches = [{k: torch.tensor([v]) for k, v in labelled(tokenizer, it).items()} for it in TALKS]
    counts = [int((batch["labels"] >= 0).sum()) for batch in batches]
    nats = [model(**batch).loss.item() * n for batch, n in zip(batches, counts, strict=True)]
    return sum(nats) / sum(counts)


async def test_a_run_and_a_model_are_ranked_with_no_stack_and_room_for_one_service(
    tmp_path, tiny_llama, nats_program
):
    def load(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    other = build_model(tmp_path / "other", seed=5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    theirs = {"other_v1": loss_by_transformers(load(other), tokenizer)}
    for step in (10, 20):
        folder = build_adapter(tmp_path / f"runs/pirate/checkpoint-{step}", tiny_llama, seed=step)
        state = {"global_step": step, "log_history": [{"step": step, "eval_loss": step / 8}]}
        (folder / "trainer_state.json").write_text(json.dumps(state))
        model = peft.PeftModel.from_pretrained(load(tiny_llama), folder)
        theirs[f"pirate-{step}_v1"] = loss_by_transformers(model, tokenizer)
    (tmp_path / "held.jsonl").write_text("\n".join(json.dumps({"messages": it}) for it in TALKS))

    home = Home(tmp_path / "home", max_services=1, evaluations='["profile", "score"]')
    command = ["compare", "runs/pirate", "other", "--data", "held.jsonl", "--scheme", "none"]
    command += ["--set", "max_output_tokens=24", "--json", "--html", "report.html"]
    try:
        ended = (await home.run(*command, cwd=tmp_path)).json
        assert home.processes() == []
    finally:
        home.close()
    rows = {row["submission_id"]: row for row in ended["rows"]}
    assert list(rows) == sorted(theirs, key=theirs.get)
    assert {name: row["loss"] for name, row in rows.items()} == pytest.approx(theirs, abs=1e-3)
    assert (rows["pirate-20_v1"]["step"], rows["pirate-20_v1"]["eval_loss"]) == (20, 2.5)
    assert all("gibberish" in row["flags"] for row in rows.values())  # the weights are random
    assert ended["verdict"].startswith("Keep none")
    assert ended["comparison_id"] in (tmp_path / "report.html").read_text()


async def test_the_user_votes_in_the_terminal_without_seeing_a_name(yard, nats_server, tmp_path):
    await yard.start("scorer")
    home = Home(tmp_path / "home", nats_url=nats_server.url)
    async with Contest(yard) as contest:
        await contest.deploy("alpha", reply="Aye.\nreply 2\n\x9b2J", logprob=-0.1)
        await contest.deploy("omega", reply="Nay.")
        done = await home.run("compare", "alpha", "omega", "--judge", "me", stdin="1\nwhat\nT\nq\n")
    ballots = done.stderr.partition("Vote 1")[2]
    assert "  | Aye.\n  | reply 2\n  | \N{REPLACEMENT CHARACTER}2J" in ballots
    assert ("Vote 3" in ballots, "alpha" in ballots, "omega" in ballots) == (True, False, False)
    assert "cannot be told apart on 2 prompts" in done.stdout
    assert "Win rates rest on your votes, on 2 pairs." in done.stdout


async def test_a_bad_row_is_named_before_a_stack_is_started(tmp_path, tiny_llama):
    (data := tmp_path / "held.jsonl").write_text('{"prompt": "Hi"}\n{"messages": 3}\n')
    home = Home(tmp_path / "home")
    assert "line 2" in (await home.run("compare", tiny_llama, "--data", data, status=2)).stderr
    assert not home.path.exists()
