"""The one block of memory that holds every loaded adapter, so that neighbours form a stack."""

import functools
import mmap
from collections.abc import Hashable

import torch

from modelyard.services.predictor.adapters import Adapter, Factors, Form
from modelyard.services.predictor.way import Way

_REMEMBERED_STACKS = 32  # making a stack's views takes a good part of a small model's step


class Arena:
    """On a CPU, only what adapters have been written to takes memory."""

    def __init__(self, size: int, way: Way) -> None:
        self._adapters: list[Adapter] = []
        self._pages = None
        if size and way.device.type == "cpu":
            self._pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            self._numbers = torch.frombuffer(self._pages, dtype=way.dtype)
        else:
            count = size // way.dtype.itemsize
            self._numbers = torch.empty(count, dtype=way.dtype, device=way.device)
        self._stack = functools.lru_cache(_REMEMBERED_STACKS)(self._views)

    def claim(self, form: Form) -> Adapter | None:
        """Take the first gap that is large enough, if there is one."""
        starts = [0, *(adapter.end for adapter in self._adapters)]
        ends = [*(adapter.offset for adapter in self._adapters), len(self._numbers)]
        for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if end - start >= form.size:
                self._adapters.insert(place, Adapter(form, start))
                return self._adapters[place]
        return None

    def free(self, adapter: Adapter) -> None:
        self._adapters.remove(adapter)
        start, end = (self._numbers.itemsize * at for at in (adapter.offset, adapter.end))
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if self._pages is not None and start < end:
            self._pages.madvise(mmap.MADV_DONTNEED, start, end - start)

    def factors(self, first: Adapter, count: int = 1) -> dict[Hashable, Factors]:
        """The matrices of `count` adapters of one form that lie end to end, by site."""
        return self._stack(first.form, first.offset, count)

    def _views(self, form: Form, offset: int, count: int) -> dict[Hashable, Factors]:
        with torch.inference_mode(False):  # the thread that loads an adapter writes to them
            return form.factors(self._numbers[offset : offset + count * form.size].view(count, -1))
