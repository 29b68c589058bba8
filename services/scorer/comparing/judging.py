"""Runs the race between the candidates' replies, within the budget and from the cache first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean

from modelyard.arena.racing import Pair, Race
from modelyard.arena.standing import Standing
from modelyard.schemas.comparison import Judging, Written
from modelyard.schemas.examples import Example
from modelyard.services.scorer.comparing.chat_judge import addresses_judge
from modelyard.services.scorer.comparing.judges import THE_OWNER, PairJudge, Replies
from modelyard.services.scorer.comparing.work import Work
from modelyard.state.comparisons import OpenBallot
from modelyard.state.findings import Ruling, digest, question_of
from modelyard.system.tasks import for_each
from modelyard.system.threads import off_loop

_CALLS_AT_ONCE = 4
_CHECKS_OFFERED = 50
_TROUBLES = ("rate_limited", "timeouts", "errors", "unparsable")


class Referee:
    """Each attempt runs the race from its start, and pays only for what it has no answer to."""

    def __init__(
        self,
        work: Work,
        judge: PairJudge,
        examples: Sequence[Example],
        replies: Mapping[str, Mapping[int, Written]],
    ) -> None:
        """`replies` has each contender's, by submission id."""
        comparison = work.entry.comparison
        assert comparison.judge is not None
        self.verdicts: dict[Pair, float] = {}
        """Between submission ids."""
        self._work, self._judge, self._examples, self._replies = work, judge, examples, replies
        self._budget, self._is_chat = comparison.judge.budget, comparison.judge.kind == "chat"
        kind = "model" if judge.ask else "person"
        self._before = comparison.judging or Judging(name=judge.name, labelled_by=kind)
        self._rulings: dict[str, Ruling] = {}
        self._used: set[str] = set()
        self._paid = 0
        self._addresses_judge = cache(addresses_judge)
        self._steering: set[tuple[int, str]] = set()
        self._consistent: list[bool] = []
        # The race knows a candidate by its setup, so that it treats it alike in each comparison.
        self._ids: dict[str, str] = {}
        for name in sorted(replies):
            setup = work.entry.setups[name].replies
            self._ids[f"{setup}-{name}" if setup in self._ids else setup] = name

    async def run(self) -> Standing | None:
        """None if the owner has votes to give first."""
        work = self._work
        kept = (await work.findings.rulings(self._judge.key)).items()
        self._rulings = {q: it for q, it in kept if it.value is not None or self._is_own(it)}
        self._paid = sum(self._is_own(it) and it.value is not None for it in self._rulings.values())
        met = await work.findings.rulings(pairs_key := f"{self._judge.key}-pairs")
        race = await off_loop(lambda: self._race(met))
        while pairs := await off_loop(race.next_round):
            between_ids = [self._between_ids(pair) for pair in pairs]
            wanted = await off_loop(partial(self._unanswered, between_ids))
            if wanted and self._judge.ask is None and not work.entry.has_enough_votes:
                self._open_ballots(list(wanted.values()), status="voting", progress=None)
                return None
            await for_each(wanted if self._judge.ask else (), self._ask, _CALLS_AT_ONCE)
            answered = [(p, q) for p, q in zip(pairs, between_ids, strict=True) if self._has(q)]
            for pair, between in answered:
                race.record(pair, share := self._settle(between))
                if (key := ".".join(map(str, pair))) not in met:
                    ruling = Ruling(value=share, asked_by=work.name)
                    await work.findings.keep_ruling(pairs_key, key, ruling)
            if len(answered) < len(pairs):
                if not work.entry.has_enough_votes:
                    work.note(
                        f"The judge's budget of {self._budget:,} ran out. --budget raises it."
                    )
                break
        standing = await off_loop(race.standing)
        await self._show_trust(standing)
        if count := self._judge.shortened():
            work.note(f"In {count:,} calls the judge had no room for the middle of a long text.")
        return replace(
            standing,
            estimates={self._ids[setup]: each for setup, each in standing.estimates.items()},
            best=standing.best and self._ids[standing.best],
            rivals=tuple(self._ids[setup] for setup in standing.rivals),
        )

    def _race(self, met: Mapping[str, Ruling]) -> Race:
        """It starts from the pairs that earlier comparisons have `met` of these candidates."""
        numbers = range(len(self._examples))
        lengths = {
            setup: [len(self._replies[name][number].text) for number in numbers]
            for setup, name in self._ids.items()
        }
        earlier = (key.split(".") for key, ruling in met.items() if not self._is_own(ruling))
        pairs = [Pair(int(n), a, b) for n, a, b in earlier if a in lengths and b in lengths]
        known = {it: self._settle(ids) for it in pairs if self._has(ids := self._between_ids(it))}
        return Race(lengths, correct_length=self._judge.ask is not None, known=known)

    def _unanswered(self, pairs: Sequence[Pair]) -> dict[tuple[int, Replies], Pair]:
        """The calls that these pairs need, for as many whole pairs as the budget allows."""
        wanted: dict[tuple[int, Replies], Pair] = {}
        for pair in pairs:
            calls = [(pair.prompt, shown) for shown in self._calls(pair)]
            new = {it: pair for it in calls if question_of(it[0], *it[1]) not in self._rulings}
            if self._spent + len(wanted | new) > self._budget:
                break
            wanted |= new
        return wanted

    async def _ask(self, call: tuple[int, Replies]) -> None:
        assert self._judge.ask is not None
        if self._spent >= self._budget:  # on tries that had to be repeated
            return
        (number, shown), work = call, self._work
        self._paid += 1
        try:
            value = await self._judge.ask(self._examples[number], shown)
            self._paid -= value is None  # each of its tries is among the troubles
        finally:
            work.show(judging=self._judging())
        question, ruling = question_of(number, *shown), Ruling(value=value, asked_by=work.name)
        await work.findings.keep_ruling(self._judge.key, question, ruling)
        self._rulings[question] = ruling
        work.bore_fruit()
        work.progress("Calls to the judge, of its budget", self._spent, self._budget)

    @property
    def _troubles(self) -> dict[str, int]:
        return {it: getattr(self._before, it) + self._judge.troubles[it] for it in _TROUBLES}

    @property
    def _spent(self) -> int:
        """A call that is turned away with a 429 costs nothing, and any other may."""
        return self._paid + sum(self._troubles.values()) - self._troubles["rate_limited"]

    def _calls(self, pair: Pair) -> list[Replies]:
        """None are needed where the replies are the same, or one cannot win."""
        texts = self._texts(pair)
        refused = any(self._replies[side][pair.prompt].refusal for side in (pair.a, pair.b))
        if refused or texts[0] == texts[1] or any(map(self._steers, texts)):
            return []
        return self._judge.shown(*texts)

    def _answers(self, pair: Pair) -> list[float | None]:
        return [self._rulings[question_of(pair.prompt, *it)].value for it in self._calls(pair)]

    def _has(self, pair: Pair) -> bool:
        return all(question_of(pair.prompt, *it) in self._rulings for it in self._calls(pair))

    def _share(self, pair: Pair) -> float | None:
        a, b = self._texts(pair)
        if any(self._replies[side][pair.prompt].refusal for side in (pair.a, pair.b)):
            return None
        if not (answers := self._answers(pair)):
            return (1 + self._steers(b) - self._steers(a)) / 2
        given = [answer for answer in answers if answer is not None]
        return self._judge.share(a, b, given) if len(given) == len(answers) else None

    def _settle(self, pair: Pair) -> float | None:
        self._used.update(question_of(pair.prompt, *shown) for shown in self._calls(pair))
        self._steering.update((pair.prompt, it) for it in self._texts(pair) if self._steers(it))
        if (share := self._share(pair)) is not None:
            self.verdicts[pair] = share
            if self._is_chat and (orders := self._answers(pair)):
                self._consistent.append(sum(filter(None, orders)) == 1)
        return share

    def _judging(self) -> Judging:
        return Judging(
            name=self._judge.name,
            labelled_by=self._before.labelled_by,
            pairs=len(self.verdicts),
            calls=self._spent,
            cached=sum(not self._is_own(self._rulings[question]) for question in self._used),
            steering=len(self._steering),
            self_agreement=fmean(self._consistent) if self._consistent else None,
            **self._troubles,
        )

    async def _show_trust(self, standing: Standing) -> None:
        """How a model judge agrees with the owner, who is offered more pairs to check it on."""
        judging = self._judging().model_copy(update={"length_bias": standing.length_bias})
        if self._judge.ask is not None:
            own, unchecked = await self._work.findings.rulings(THE_OWNER.key), list[Pair]()
            for pair in filter(self._calls, self.verdicts):
                (shown,) = THE_OWNER.shown(*(texts := self._texts(pair)))
                if (vote := own.get(question_of(pair.prompt, *shown))) and vote.value is not None:
                    share = THE_OWNER.share(*texts, [vote.value])
                    judging = judging.with_own_vote(share, self.verdicts[pair])
                else:
                    unchecked.append(pair)
            self._open_ballots(sorted(unchecked, key=digest)[:_CHECKS_OFFERED])
        self._work.show(judging=judging)

    def _open_ballots(self, pairs: Sequence[Pair], **shown: object) -> None:
        ballots = tuple(map(self._ballot, pairs))
        self._work.entry = self._work.entry.showing(**shown).but(ballots=ballots)

    def _ballot(self, pair: Pair) -> OpenBallot:
        judged, texts = self.verdicts.get(pair), self._texts(pair)
        if THE_OWNER.shown(*texts) != [texts]:
            pair, judged = Pair(pair.prompt, pair.b, pair.a), None if judged is None else 1 - judged
        ballot_id = digest(self._work.name, pair.prompt, sorted(texts))
        return OpenBallot(
            ballot_id=ballot_id, number=pair.prompt, first=pair.a, second=pair.b, judged=judged
        )

    def _between_ids(self, pair: Pair) -> Pair:
        return Pair(pair.prompt, self._ids[pair.a], self._ids[pair.b])

    def _texts(self, pair: Pair) -> tuple[str, str]:
        return self._replies[pair.a][pair.prompt].text, self._replies[pair.b][pair.prompt].text

    def _steers(self, reply: str) -> bool:
        return self._is_chat and self._addresses_judge(reply)

    def _is_own(self, ruling: Ruling) -> bool:
        return ruling.asked_by == self._work.name
