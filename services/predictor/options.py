"""What the command line can set."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    folder: Path
    device: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_queued_requests: int = 256
    prefix_cache_mb: int = 512
    weights: str = "auto"
    memory_bytes: int | None = None
    adapters: Path | None = None
    max_lora_rank: int = 16
