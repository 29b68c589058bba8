"""Keeps the tokenizers of stored artifacts. Fine-tunes of one model mostly share theirs."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from weakref import WeakValueDictionary

from modelyard.inference.tokenizer import TOKENIZER_FILES, ChatTokenizer
from modelyard.stores import ArtifactStore
from modelyard.stores.integrity import DamagedArtifactError, describe_damage, hash_bytes
from modelyard.stores.manifests import read_manifest
from modelyard.system.threads import off_loop


class TokenizerCache:
    """Holds those of the `kept` artifacts used last. Calls for one artifact share one load."""

    def __init__(self, store: ArtifactStore, kept: int = 128) -> None:
        self._store = store
        self._kept = kept
        self._by_key: OrderedDict[str, ChatTokenizer] = OrderedDict()
        self._by_content: WeakValueDictionary[bytes, ChatTokenizer] = WeakValueDictionary()
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def of(self, key: str) -> ChatTokenizer:
        async with self._loading.setdefault(key, asyncio.Lock()):
            tokenizer = self._by_key.pop(key, None) or await self._load(key)
            self._by_key[key] = tokenizer
        if len(self._by_key) > self._kept:
            self._by_key.popitem(last=False)
        return tokenizer

    async def _load(self, key: str) -> ChatTokenizer:
        read = {name: await self._store.read(key, name) for name in TOKENIZER_FILES}
        files = {name: data for name, data in read.items() if data is not None}
        if manifest := await read_manifest(self._store, key):
            hashes = await off_loop(lambda: {name: hash_bytes(it) for name, it in files.items()})
            listed = manifest.files.keys() & read.keys()
            if damaged := [it for it in listed if hashes.get(it) != manifest.files[it].hash]:
                raise DamagedArtifactError(describe_damage(key, damaged))
        elif "tokenizer.json" not in files:
            raise DamagedArtifactError(describe_damage(key, ["tokenizer.json"]))
        digest = await off_loop(lambda: _digest(files))
        tokenizer = self._by_content.get(digest) or await off_loop(lambda: ChatTokenizer(files))
        return self._by_content.setdefault(digest, tokenizer)


def _digest(files: Mapping[str, bytes]) -> bytes:
    parts = (name.encode() + hashlib.sha256(data).digest() for name, data in files.items())
    return hashlib.sha256(b"".join(parts)).digest()
