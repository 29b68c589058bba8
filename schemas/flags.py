"""What can be wrong with a reply, whatever was asked."""

from typing import Literal

Flag = Literal["loops", "gibberish", "empty", "never_ends", "leaks"]
