"""Quicker imports."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off what imports make, which lasts as long as the process.

    Walking it is a fifth of their time. Use it once, as the process starts.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
