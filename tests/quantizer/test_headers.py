"""The readers of weight files survive seeded fuzzing, with only clear errors."""

import io
import json
import random
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch

from modelyard.errors import PermanentError
from modelyard.services.quantizer.checkpoint import read_weight_file
from modelyard.services.quantizer.sources import SourceFile

TENSORS = {"a": torch.ones(3, 4), "b": torch.zeros(5, dtype=torch.bfloat16), "c": torch.ones(())}
ODD_VALUES = [None, True, -1, 0, 1.5, 2**70, "", "F4", "F32", [], [[]], [-1, -4], [2**61] * 3, {}]


@dataclass(eq=False)
class InMemory(SourceFile):
    data: bytes = b""

    async def read(self, offset, size):
        return self.data[offset : offset + size]

    async def content_id(self):
        return self.data.hex()


async def is_accepted(name, data):
    try:
        tensors = await read_weight_file(InMemory(name, len(data), None, data))
    except PermanentError as error:
        assert error.message.startswith(name)  # noqa: PT017 (acceptance is right too)
        return False
    assert all(0 <= t.span.start <= t.span.stop <= len(data) for t in tensors.values())
    return True


def pickled(*, zipped):
    buffer = io.BytesIO()
    torch.save(TENSORS, buffer, _use_new_zipfile_serialization=zipped)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["safetensors", "zip.bin", "legacy.bin"])
async def test_damaged_bytes_give_a_clear_error_or_tensors_within_the_file(kind):
    whole = pickled(zipped=kind == "zip.bin") if "bin" in kind else safetensors.torch.save(TENSORS)
    assert await is_accepted(f"model.{kind}", whole)
    dice, verdicts = random.Random(0), set()
    for _ in range(1000):
        data = bytearray(whole)
        for _ in range(dice.randint(1, 3)):
            at, cut = dice.randrange(len(whole)), dice.choice([0, 1, 1, 1, 1, 8, 10_000])
            data[at : at + cut] = dice.randbytes(dice.choice([0, 1, 1, 1, 8]))
        verdicts.add(await is_accepted(f"model.{kind}", bytes(data)))
    assert verdicts == {True, False}


async def test_an_odd_header_is_accepted_exactly_when_safetensors_accepts_it():
    whole = safetensors.torch.save(TENSORS)
    end = 8 + int.from_bytes(whole[:8], "little")
    for name in TENSORS:
        for key in ("dtype", "shape", "data_offsets", None):
            for value in ODD_VALUES:
                header = json.loads(whole[8:end])
                header[name] = header[name] | {key: value} if key else value
                text = json.dumps(header).encode()
                data = len(text).to_bytes(8, "little") + text + whole[end:]
                try:
                    expected = bool(safetensors.deserialize(data))
                except safetensors.SafetensorError:
                    expected = False
                assert await is_accepted("model.safetensors", data) == expected, header


async def test_a_header_longer_than_the_first_read_is_read_whole():
    data = safetensors.torch.save({f"tensor.{n}": torch.ones(1) for n in range(3000)})
    assert len(await read_weight_file(InMemory("model.safetensors", len(data), None, data))) == 3000
