import math

import numpy as np
import pytest

from modelyard.schemas.comparison import Comparison, Row, Written
from modelyard.schemas.contestants import rows_of, samples_of
from modelyard.schemas.examples import Example
from modelyard.schemas.stages import now
from modelyard.services.scorer.comparing.answer import answer
from modelyard.state.findings import Losses
from tests import records

COUNT = 40
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Grüß dich"}]
EXAMPLES = [Example(line=10 + n, messages=TURNS) for n in range(COUNT)]
HARDNESS = np.random.default_rng(0).uniform(1, 5, COUNT)


def losses(gap, noise=0.01, tokens=10, seed=1, **more):
    wobble = np.random.default_rng(seed).normal(size=COUNT)
    each = HARDNESS + gap + noise * (wobble - wobble.mean())
    return Losses(sums=list(10 * each), tokens=[tokens] * COUNT, **more)


def comparison(names, flagged=()):
    rows = [
        Row(submission_id=it, model_repo=it, label=it, flags=["gibberish"] * (it in flagged))
        for it in names
    ]
    about = {"data_id": "d", "data_name": "d", "examples": COUNT}
    return Comparison(comparison_id="c", timestamp=now(), rows=rows, **about)


def answered(flagged=(), **each):
    asked = comparison(each, flagged)
    measured = {name: found for name, found in each.items() if found}
    return asked.model_copy(update=answer(asked, EXAMPLES, measured, None))


def test_a_small_gap_shows_since_both_had_the_same_conversations():
    ended = answered(late=losses(0.05), early=losses(0, seed=2))
    assert ended.verdict.startswith("Keep early: it has a lower held-out loss")
    early, late = ended.rows
    assert (ended.winner, early.loss) == ("early", pytest.approx(HARDNESS.mean()))
    assert early.loss < late.loss_interval[0] < late.loss


def test_two_that_are_close_get_no_winner_and_the_number_that_would_do():
    ended = answered(a=losses(0, noise=0), b=losses(0.02, noise=0.1), far=losses(1))
    told = "a and b cannot be told apart on 40 conversations; about "
    assert (ended.winner, ended.verdict.startswith(told)) == (None, True)
    assert 100 <= int(ended.verdict.removeprefix(told).split()[0]) <= 500


def test_a_flagged_candidate_never_wins():
    ended = answered(["odd"], odd=losses(-1), a=losses(0), b=losses(1))
    assert ([row.label for row in ended.rows], ended.winner) == (["a", "b", "odd"], "a")
    assert ended.verdict.endswith("odd is flagged for gibberish.")
    ended = answered(["a", "b"], b=losses(1), a=losses(0))
    assert ([row.label for row in ended.rows], ended.winner) == (["a", "b"], None)
    assert ended.verdict.startswith("Keep none")


def test_where_loss_says_nothing_the_answer_says_what_would():
    assert "same weights" in answered(cool=losses(0), warm=losses(0)).verdict
    assert "--data with reference replies" in answered(a=None, b=None).verdict


def test_other_tokenizers_are_compared_in_bits_per_byte():
    ended = answered(fine=losses(0.5, tokens=20), coarse=losses(0))
    assert (ended.loss_unit, ended.winner) == ("bits per byte", "coarse")
    assert ended.rows[0].loss == pytest.approx(10 * HARDNESS.mean() / math.log(2) / 11)


def test_a_row_that_one_cannot_score_is_left_out_for_all_and_named():
    short = losses(0.5, left_out={0: "It is too long."})
    short.tokens[0] = 0
    ended = answered(short=short, long=losses(0, noise=0))
    assert (ended.loss_unit, ended.rows[0].loss) == (
        "nats per token",
        pytest.approx(HARDNESS[1:].mean()),
    )
    assert "line 10, for every candidate. It is too long." in ended.notes[0]


def test_a_label_is_as_short_as_tells_the_candidates_apart():
    def labels(*folders):
        return [
            row.label
            for row in rows_of(
                [
                    records.pending(f"id{n}", model_repo=it, training={"run": it.split("/")[1]})
                    for n, it in enumerate(folders)
                ]
            )
        ]

    assert labels("/a/checkpoint-1", "/a/checkpoint-2") == ["checkpoint-1", "checkpoint-2"]
    assert labels("/a/checkpoint-1", "/b/checkpoint-1") == ["a/checkpoint-1", "b/checkpoint-1"]
    assert labels("/a/checkpoint-1", "/a/checkpoint-1") == ["id0", "id1"]


def test_the_replies_that_differ_most_come_first():
    pairs = [("the same words", "the same words"), ("aye aye", "no"), ("good day", "good night")]
    replies = {
        name: {n: Written(text=pair[side]) for n, pair in enumerate(pairs)}
        for side, name in enumerate("ab")
    }
    assert [it.line for it in samples_of(comparison("ab"), EXAMPLES, replies)] == [11, 12, 10]
