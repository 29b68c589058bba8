"""Calibrates as the product does, and keeps the text: `ours.py SCHEME MODEL OUT TEXT SEED`."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.calibrating import Calibration
from modelyard.services.quantizer.calibration.walk import Walk
from modelyard.services.quantizer.plan import make_plan
from modelyard.stores.folder import FolderStore


async def main(scheme: Any, model: str, out: str, text: str, seed: str) -> None:
    gather = Walk.gather

    def gather_and_keep(*arguments: Any) -> Any:
        tokens, notes = gather(*arguments)
        Path(text).write_text(json.dumps(tokens.tolist()))
        return tokens, notes

    Walk.gather = gather_and_keep
    plan = await make_plan(model, revision=None, scheme=scheme, calibration=Calibration(int(seed)))
    store = FolderStore(Path(out).parent)
    await build_artifact(plan, store, Path(out).name, device="cpu", verify=False)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
