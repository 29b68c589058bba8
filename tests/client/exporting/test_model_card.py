"""The card has the figures, nothing private, and nobody's markup."""

import html
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from modelyard.client.exporting.model_card import model_card
from modelyard.client.exporting.sampling import Usage
from modelyard.client.exporting.weights import Weights
from modelyard.schemas.arena import Rating
from modelyard.schemas.artifact import Fidelity, Manifest
from modelyard.schemas.comparison import Comparison, ComparisonRequest, JudgeChoice, Judging, Row
from modelyard.schemas.profile import LatencyLevel, Profile
from modelyard.schemas.score import Score
from modelyard.schemas.stages import now
from modelyard.schemas.stress import StressCheck
from modelyard.state.comparisons import Comparisons
from tests import records
from tests.client.exporting.exports import card_of, exported, front_matter, stored

FOLDER = "/home/alice/my runs/pirate/checkpoint-300"
FIDELITY = Fidelity(mean_relative_error=0.1, worst_relative_error=0.2, kl=0.25, top1_agreement=0.8)
MANIFEST = Manifest(digest="d", scheme="w4a16", model=records.FACTS, files={}, fidelity=FIDELITY)


def card(record, comparison=None, stops=()):
    usage = Usage({"stop_strings": list(stops)}, [])
    return model_card(record, Weights(Path(), MANIFEST, "/home/alice/base"), usage, comparison)


def compared(record, *, label="checkpoint-300", judge="me", judge_model=None, **fields):
    own = Row(
        submission_id=record.submission_id,
        model_repo=record.model_repo,
        label=label,
        loss=1.5,
        loss_interval=(1.25, 1.75),
        win_rate=0.7,
        win_interval=(0.6, 0.8),
        flags=("loops",),
    )
    usual = {
        "comparison_id": "cmp-1",
        "timestamp": now(),
        "developer_uid": "alice",
        "data_id": "d",
        "data_name": "/home/alice/my data/heldout.jsonl",
        "examples": 40,
        "judge": JudgeChoice(name=judge, model=judge_model),
        "judging": Judging(name=judge, labelled_by="model", pairs=120, self_agreement=0.9),
        "rows": (Row(submission_id="other", model_repo="org/other", label="other", loss=9), own),
        "loss_unit": "nats per token",
        "verdict": f"Keep {label}.",
    }
    return Comparison(**usual | fields)


def rendered(card):
    return (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .render(card.split("---\n", 2)[2])
    )


def test_every_figure_is_on_the_card_with_its_interval():
    level = LatencyLevel(batch_size=1, throughput=2, latency_mean=0.5, latency_p50=1, latency_p90=1)
    measured = {
        "rating": Rating(celo_rating=1210, celo_interval=(1190, 1230), num_battles=55, num_wins=30),
        "family_friendly": Score(score=0.95, interval=(0.9, 0.98), count=200),
        "profile": Profile(latencies=[level], device="cuda:0"),
        "gpu_counts": {"NVIDIA H100": 1},
        "stress": StressCheck(passed=True, gate_seconds=4, flags=("empty",)),
    }
    record = records.deployed(training={"run": "pirate", "step": 300, "eval_loss": 1.234})
    comparison = compared(record, judge="http://127.0.0.1:9/v1", judge_model="big-judge")
    text = card(record.model_copy(update=measured), comparison)
    for figure in [
        *("pirate, step 300", "1.2340", "w4a16", "10.00% on average", "KL 0.25", "80.0%"),
        *("one of 2 candidates, on 40 examples of heldout.jsonl", "Keep checkpoint-300."),
        *("1.5000 nats per token", "1.2500 to 1.7500", "70.0% (95% interval: 60.0% to 80.0%)"),
        *("Model-labelled, by big-judge, on 120 pairs", "repetition loops", "empty replies"),
        *("1210 (95% interval: 1190 to 1230)", "95.0%", "1 x NVIDIA H100, 0.50 s"),
    ]:
        assert figure in text
    assert "labelled" not in card(record, compared(record))
    assert "## Figures" not in card(record)


@pytest.mark.parametrize(
    ("judge", "judge_model"),
    [
        ("https://Gpu7.corp.test:8443/v1?key=secret", "/home/alice/judges/big"),
        ("http://gpu7/v1", None),
        ("/home/alice/my judges/reward", None),
    ],
)
def test_no_path_host_key_or_developer_is_on_the_card(judge, judge_model):
    record = records.deployed(
        model_repo=FOLDER, developer_uid="alice", model_name=FOLDER, training={"run": FOLDER}
    )
    host = "gpu7.corp.test:8443" if "corp" in judge else judge
    verdict = f"Keep {FOLDER} over /home/alice/b/c, says {judge} ({host}), in 3/4 of pairs."
    comparison = compared(
        record, label=FOLDER, judge=judge, judge_model=judge_model, verdict=verdict
    )
    text = card(record, comparison)
    assert "Keep checkpoint-300 over c, says" in text
    assert "in 3/4 of pairs." in text
    for private in ("alice", "/home", "gpu7", "8443", "secret", "my runs", "my judges"):
        assert private not in text.lower()
    assert front_matter(text).keys() == {"library_name", "pipeline_tag", "tags"}


def test_users_text_stays_text():
    said = "x | <img src=a> [a](b) ![c](d) *e* _f_ `g` ~~h~~ &amp; \\ #\n---\nlicense: mit\n```"
    record, plain = (
        records.deployed(model_name=name, training={"run": name}) for name in (said, "PLAIN")
    )
    text = card(record, compared(record, label=said, data_name=said), [said])
    expected = card(plain, compared(plain, label="PLAIN", data_name="PLAIN"), [said])
    assert front_matter(text) == front_matter(expected)
    on_one_line = html.escape(" ".join(said.split()))
    assert rendered(text) == rendered(expected).replace("PLAIN", on_one_line)
    assert rendered(text).count("<pre>") == 2


async def test_the_latest_comparison_that_measured_it_is_the_one_shown(shop, model, out):
    record, comparisons = await stored(shop, model), await Comparisons.open(shop.state)
    own = compared(record).rows[1]
    endings = [
        {"status": "done", "rows": (own,), "verdict": "The first."},
        {"status": "done", "rows": (own,), "verdict": "The second."},
        {"status": "done", "rows": (own.model_copy(update={"error": "It broke."}),)},
        {"status": "cancelled", "rows": (own,)},
    ]
    example = {"line": 1, "messages": [{"role": "user", "content": "Hello"}]}
    request = ComparisonRequest(submission_ids=[record.submission_id], examples=[example])
    names = []
    for ending in endings:
        names.append((await comparisons.start(request)).comparison_id)
        await comparisons.change(names[-1], lambda entry, fields=ending: entry.showing(**fields))
    assert (await exported(shop.settings, record, out)).comparison_id == names[1]
    assert "The second." in card_of(out)
