"""Hands freed memory back to the operating system, which glibc does not do by itself."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


def trim_heap() -> None:
    if _malloc_trim:
        _malloc_trim(0)
