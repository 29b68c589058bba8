"""Loads judges and reward models. Torch is imported only here, at first use and off the loop."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from modelyard.errors import ModelyardError
from modelyard.services.scorer.judges import Judgement
from modelyard.settings import Settings
from modelyard.system.threads import off_loop

if TYPE_CHECKING:
    from modelyard.services.scorer.reward_model import RewardModel

# While it builds a model, transformers changes torch's defaults for the whole process.
_one_load = threading.Lock()


@dataclass
class LocalJudge:
    name: str
    _judging: Callable[[Sequence[str], threading.Event], list[Judgement]]
    _busy: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def verdicts(self, texts: Sequence[str]) -> list[Judgement]:
        stop = threading.Event()
        try:
            async with self._busy:
                return await off_loop(lambda: self._judging(texts, stop), stop)
        except ModelyardError as error:
            raise _bad_judge(self.name, error) from error


async def load_judge(settings: Settings) -> LocalJudge:
    def load() -> LocalJudge:
        from modelyard.services.scorer.fetching import fetch

        fetched = fetch(settings.judge_repo, trusted=True)
        with _one_load:
            from modelyard.services.scorer.classifier import Classifier
            from modelyard.services.scorer.local_judges import judging

            model = Classifier(fetched.folder, settings.scorer_device)
        return LocalJudge(fetched.name, judging(model, settings))

    try:
        return await off_loop(load)
    except ModelyardError as error:
        raise _bad_judge(settings.judge_repo, error) from error


async def load_reward_model(repo: str, settings: Settings, *, trusted: bool) -> "RewardModel":
    """An error's message is only the cause."""

    def load() -> "RewardModel":
        from modelyard.services.scorer.fetching import fetch

        most, offered = settings.reward_max_bytes, settings.offline_repos
        fetched = fetch(repo, trusted=trusted, max_bytes=most, offline_repos=offered)
        with _one_load:
            from modelyard.services.scorer.classifier import Classifier
            from modelyard.services.scorer.reward_model import RewardModel

            return RewardModel(Classifier(fetched.folder, settings.scorer_device))

    return await off_loop(load)


def _bad_judge(name: str, error: ModelyardError) -> ModelyardError:
    return type(error)(
        "bad_judge",
        f"The judge {name} cannot be used: {error.message}. The operator must check judge_model "
        "and its settings; then `modelyard retry` scores again.",
    )
