"""An attached LoRA's own artifact: plain peft, with one rank and one alpha for every layer."""

import hashlib
import json
import statistics
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import ARTIFACT_FORMAT_VERSION, Fidelity, Manifest
from modelyard.schemas.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES
from modelyard.services.quantizer.build import workplace, write_small_files
from modelyard.services.quantizer.codes import as_bits, as_floats, is_finite
from modelyard.services.quantizer.headers import Shape, Stored, write_header
from modelyard.services.quantizer.pipeline import check_disk, describe_file
from modelyard.services.quantizer.plan import DIGEST_LENGTH, Plan
from modelyard.services.quantizer.sources import dump_json, read_stretch, write_at
from modelyard.stores import ArtifactStore
from modelyard.stores.manifests import write_manifest
from modelyard.system.threads import off_loop

_WEIGHTS = ADAPTER_WEIGHT_FILES[0]


@dataclass(frozen=True)
class _Factor:
    """One half of a pair, as it is written: padded with zeros to `shape`, and times `gain`."""

    name: str
    stored: Stored
    shape: Shape
    gain: float = 1.0

    @property
    def dtype(self) -> str:
        return self.stored.dtype if self.gain == 1 else "F32"


@dataclass(frozen=True)
class AdapterPlan:
    digest: str
    rank: int
    factors: list[_Factor]
    small_files: dict[str, bytes]
    merged: Plan

    @classmethod
    async def of(cls, merged: Plan, base_digest: str) -> Self:
        assert merged.adapter is not None
        rank = merged.adapter.rank
        deltas = {w.name.removesuffix(".weight"): w.delta for w in merged.weights if w.delta}
        # The layers that have this scale, which are usually all, keep their very bits.
        scale = statistics.mode(sorted(delta.scale for delta in deltas.values())) or 1.0
        factors = []
        for module, delta in sorted(deltas.items()):
            name, a, b = f"base_model.model.{module}.lora_", delta.a, delta.b
            factors.append(_Factor(f"{name}A.weight", a, (rank, a.shape[1])))
            factors.append(_Factor(f"{name}B.weight", b, (b.shape[0], rank), delta.scale / scale))
        alpha = float(f"{scale * rank:.15g}")
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_digest,
            "r": rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "target_modules": sorted(deltas),
        }
        # The merged digest covers the adapter's tensors and scales, and the tokenizer's files.
        recipe = json.dumps([ARTIFACT_FORMAT_VERSION, "attached", merged.digest, base_digest])
        digest = hashlib.sha256(recipe.encode()).hexdigest()[:DIGEST_LENGTH]
        files = merged.small_files | {ADAPTER_CONFIG: dump_json(config)}
        return cls(digest, rank, factors, files, merged)


async def build_adapter_artifact(plan: AdapterPlan, store: ArtifactStore, key: str) -> Manifest:
    file = plan.factors[0].stored.file
    async with workplace(plan.merged, store, key) as scratch:
        source, target = file.path or scratch / "source", scratch / _WEIGHTS
        needed = _layout(plan)[2] + (0 if file.path else file.size)
        await off_loop(lambda: check_disk(needed, scratch))
        if file.path is None:
            await file.download(range(file.size), source, lambda _: None)
        stop = threading.Event()
        await off_loop(lambda: _write_weights(plan, source, target, stop), stop)
        files = {_WEIGHTS: await describe_file(target)}
        await store.move_in(key, _WEIGHTS, target)
    files |= await write_small_files(store, key, plan.small_files)
    manifest = Manifest(
        digest=plan.digest,
        scheme=plan.merged.scheme,
        model=plan.merged.model,
        files=dict(sorted(files.items())),
        fidelity=Fidelity(),
        base_model=plan.merged.hub_base or plan.merged.sources[-1].name,
        calibration=plan.merged.calibration and plan.merged.calibration.recorded,
    )
    await write_manifest(store, key, manifest)
    return manifest


def _layout(plan: AdapterPlan) -> tuple[bytes, dict[str, int], int]:
    return write_header((factor.name, factor.dtype, factor.shape) for factor in plan.factors)


def _write_weights(plan: AdapterPlan, source: Path, target: Path, stop: threading.Event) -> None:
    header, offsets, _ = _layout(plan)
    with target.open("wb", buffering=0) as writer:
        write_at(writer.fileno(), header, 0)
        for factor in plan.factors:
            if stop.is_set():
                return
            write_at(writer.fileno(), _encoded(factor, source), offsets[factor.name])


def _encoded(factor: _Factor, source: Path) -> bytes:
    stored = factor.stored
    data = read_stretch(source, stored.offset, len(stored.span))
    stored.file.check_unchanged()
    bits = as_bits(stored, data)
    if factor.gain != 1:
        bits = (as_floats(bits, stored.dtype) * np.float32(factor.gain)).view(np.uint32)
    if not is_finite(bits, factor.dtype):
        raise PermanentError(
            "not_finite",
            f"{factor.name} in {stored.file.name} holds NaN or infinity. Training has probably "
            "diverged or overflowed fp16: submit an earlier checkpoint, or use bf16.",
        )
    padded = np.zeros(factor.shape, bits.dtype)
    padded[: bits.shape[0], : bits.shape[1]] = bits
    return padded.tobytes()
