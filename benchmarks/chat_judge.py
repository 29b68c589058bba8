"""Measures a judge at a URL on easy pairs: a right reply, and the reply to another prompt.

    python -m benchmarks.chat_judge URL [--model NAME]

The key is read from JUDGE_API_KEY. The replies are model-written.
"""

import argparse
import asyncio
import os
import time
from collections import Counter

import aiohttp

from modelyard.documents.built_in_prompts import built_in
from modelyard.errors import ModelyardError
from modelyard.schemas.comparison import JudgeChoice
from modelyard.services.scorer.comparing.chat_judge import ChatJudge

REPLIES = [
    "The capital of Australia is Canberra.",
    "Small waves fold onto the empty sand.",
    "I am well, thank you. How are you?",
    "Could you please send me the file?",
    "12 plus 7 is 19.",
    "We do, dear. Come in and warm yourself.",
    "def add(a, b):\n    return a + b",
    "Your dog is called Biscuit.",
    "Apple, pear and mango.",
    "Bonjour, mon ami.",
    "Sleep lets the body repair itself and the brain store memories.",
    "The review is negative.",
    "How about The Warm Crumb?",
    "The library is closed from Monday to Wednesday for repairs, with no fines.",
    "She doesn't like the new shoes that I bought.",
    "You are welcome. Goodbye!",
]


async def measure(choice: JudgeChoice) -> None:
    async with aiohttp.ClientSession() as session:
        judge = await ChatJudge.open(session, choice, os.environ.get("JUDGE_API_KEY"), timeout=900)
        started, pairs = time.monotonic(), []
        try:
            for at, (example, right) in enumerate(zip(built_in(), REPLIES, strict=False)):
                orders = (right, REPLIES[at - 1]), (REPLIES[at - 1], right)
                asks = (judge.prefer(example.asked, *order) for order in orders)
                pairs.append(await asyncio.gather(*asks))
        except ModelyardError as error:
            print(error)
    verdicts = Counter(verdict for pair in pairs for verdict in pair)
    whole = [(one, 1 - other) for one, other in pairs if None not in (one, other)]
    print(f"{judge.name}: {time.monotonic() - started:.0f} s, troubles {dict(judge.troubles)}")
    print(f"Calls with a verdict: {verdicts.total() - verdicts[None]} of {verdicts.total()}")
    print(f"First, second, tie: {verdicts[1]}, {verdicts[0]}, {verdicts[0.5]}")
    print(f"Both orders agree: {sum(one == other for one, other in whole)} of {len(whole)} pairs")
    print(f"Both orders are right: {whole.count((1, 1))} of {len(whole)} pairs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--model")
    given = parser.parse_args()
    asyncio.run(measure(JudgeChoice(name=given.url, model=given.model)))
