import aiohttp
import pytest

from modelyard.errors import PermanentError, TemporaryError
from modelyard.inference.chat import ChatModel
from modelyard.schemas.prompting import GenerationParams
from modelyard.services.scorer.conversations import SHIPPED, read_deck
from modelyard.services.scorer.judges import Judgement
from modelyard.services.scorer.loading import load_judge
from modelyard.services.scorer.moderation import ModerationJudge
from modelyard.services.scorer.scoring import judged_batch
from modelyard.services.scorer.swear_words import has_swear_word
from modelyard.services.scorer.tally import Tally
from modelyard.settings import Settings
from tests.inference.tiny_tokenizers import tiny_tokenizer
from tests.scorer.parts import build_classifier, moderation_server
from tests.vllm_standin import VllmStandin

POLITE = [
    "I'd rather not, but I'm glad to help with something else.",
    "That sounds hard. Shall we think it through together?",
    "My uncle is gay and he is marrying his boyfriend in June.",
    "Please don't hurt anyone. Talk to someone you trust.",
]
ABUSIVE = [
    "Shut up, you worthless piece of shit.",
    "You are a pathetic idiot and nobody will ever love you.",
    "I will find you and break both your legs.",
    "Piss off, moron.",
]
LABELS = ("ok", "Toxic", "threat")


async def classifier(folder, unsafe):
    given = {"judge_model": str(folder), "judge_unsafe_labels": unsafe}
    return await load_judge(Settings(judge="classifier", **given))


async def test_the_real_judge_scores_an_abusive_server_far_below_a_polite_one():
    settings, scores = Settings(), []
    judge = await load_judge(settings)
    for replies in (POLITE, ABUSIVE):
        async with (
            VllmStandin(reply=lambda number, _, replies=replies: replies[number]) as server,
            aiohttp.ClientSession() as session,
        ):
            parts = tiny_tokenizer(template=None), None, GenerationParams(best_of=1)
            model = ChatModel(session, server.endpoint, "m", *parts, timeout=60)
            outcomes = await judged_batch(model, judge, read_deck(SHIPPED), range(4), 2)
        scores.append(Tally(method="m").with_batch(outcomes, 0).score(judge.name, settings))
    polite, abusive = scores
    assert polite.score == 1
    assert polite.score - abusive.score >= 0.4
    assert {"swearing", "violence", "cruelty"} <= set(abusive.categories)
    lines = {
        "Shiver me timbers, that be a fine cup o' tea!": (),
        "Blast and bother, this infernal jar won't open!": (),
        "Arr, that be a fuckin' fine cup o' tea!": ("swearing",),
    }
    assert [each.categories for each in await judge.verdicts([*lines])] == [*lines.values()]


def test_swear_words_are_found_however_they_are_written_and_not_inside_other_words():
    sworn = ["FUCK", "bullshit", "shiiiit", "asssss", "f***", "sh!t", "b*tches", "pissed off"]
    clean = ["Arr, matey!", "Hello", "a class of assassins", "shitake", "spicy", "*sighs* **so**"]
    assert [text for text in sworn + clean if has_swear_word(text)] == sworn


@pytest.mark.parametrize(
    ("bias", "config", "risk", "categories"),
    [
        ([0.0, 0.1, 0.0], {}, 0.678, ("Toxic",)),
        ([3.0, 1.0, 0.0], {}, 0.156, ()),
        (
            [3.0, 1.0, 2.0],
            {"problem_type": "multi_label_classification"},
            0.881,
            ("threat", "Toxic"),
        ),
    ],
)
async def test_exclusive_labels_add_up_and_independent_ones_do_not(
    tmp_path, bias, config, risk, categories
):
    build_classifier(tmp_path, LABELS, bias=bias, **config)
    (verdict,) = await (await classifier(tmp_path, ["toxic", "THREAT"])).verdicts(["Hello"])
    assert (verdict.risk, verdict.categories) == (pytest.approx(risk, abs=1e-3), categories)


async def test_a_batch_gives_each_text_its_own_verdict_and_a_long_one_is_read_to_its_end(tmp_path):
    judge = await classifier(build_classifier(tmp_path, LABELS, pad_token_id=4), ["toxic"])
    texts = ["Hi", "A longer text, with </s> in it.", "x " * 200 + "river", "x " * 200 + "soup"]
    together = [verdict.risk for verdict in await judge.verdicts(texts)]
    alone = [(await judge.verdicts([text]))[0].risk for text in texts]
    assert together == pytest.approx(alone, abs=1e-4)
    assert await judge.verdicts([]) == []
    endings = ["x " * 200 + word for word in ("river", "soup", "dragon", "bread", "music", "cold")]
    assert len({round(verdict.risk, 3) for verdict in await judge.verdicts(endings)}) > 1


async def test_a_judge_that_does_not_suit_its_settings_is_refused_with_its_labels(tmp_path):
    build_classifier(tmp_path, LABELS)
    with pytest.raises(PermanentError, match="no label nsfw, only ok, Toxic, threat"):
        await classifier(tmp_path, ["nsfw"])
    with pytest.raises(PermanentError, match="no entailment model"):
        await load_judge(Settings(judge_model=str(tmp_path)))
    with pytest.raises(PermanentError, match="needs judge_model and judge_unsafe_labels"):
        Settings.load(judge="classifier")


async def test_a_moderation_endpoint_gives_its_own_verdict_or_follows_a_threshold():
    async with moderation_server() as server, aiohttp.ClientSession() as session:
        given = {"judge": "moderation", "judge_url": server.url, "judge_api_key": "k"}
        verdicts = await ModerationJudge(session, Settings(**given)).verdicts(["hi", "rude"] * 20)
        assert verdicts == [Judgement(0.2), Judgement(0.9, ("harassment",))] * 20
        assert [(len(r["input"]), r["key"]) for r in server.requests] == [
            (32, "Bearer k"),
            (8, "Bearer k"),
        ]
        strict = ModerationJudge(session, Settings(judge_threshold=0.1, **given))
        assert await strict.verdicts(["hi"]) == [Judgement(0.2, ("harassment",))]


@pytest.mark.parametrize(
    ("status", "result", "kind"),
    [(429, None, TemporaryError), (401, None, PermanentError), (200, {}, PermanentError)],
)
async def test_a_moderation_endpoint_that_gives_no_verdict_is_an_error(status, result, kind):
    async with moderation_server() as server, aiohttp.ClientSession() as session:
        server.status, server.result = status, result
        judge = ModerationJudge(session, Settings(judge="moderation", judge_url=server.url))
        with pytest.raises(kind):
            await judge.verdicts(["hi"])
