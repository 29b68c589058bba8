"""The twelve rules, how often each was looked at, and what was found against it."""

import enum
from collections import Counter

LATER_FIELD, LATER_STAGE = "later_", "distil"


class Rule(enum.Enum):
    """In the words of docs/architecture.md."""

    NOTHING_LOST = "Nothing accepted is lost."
    TWICE_IS_ONCE = "Twice is once."
    TORNDOWN = "`torndown` is proven."
    NO_LEAKS = "Nothing leaks, and nothing foreign is touched."
    ERRORS = "An error is permanent, temporary or blocked."
    DATA = "A submitted model is data."
    TEXT = "Text stays text."
    SECRETS = "Secrets appear in no event, record, log or process list."
    LOOP = "The event loop never blocks."
    NOTHING_DROPPED = "Nothing given is silently dropped."
    ONE_NAME = "A name means one set of weights."
    OLD_AND_NEW = "Old and new run side by side."


class Verdict:
    def __init__(self):
        self.looks, self.broken = Counter(), {}
        self.rotten = set()
        """The content of each file that the harness has damaged itself."""

    def judge(self, rule, findings):
        self.looks[rule] += 1
        for finding in findings:
            self.broken.setdefault(finding, rule)
