"""Starts the predictor: `python -m modelyard.services.predictor DIR --port P`."""

import argparse
import errno
import os
import socket
import sys
from pathlib import Path

from modelyard.services.predictor.options import Options

PORT_TAKEN = os.EX_TEMPFAIL


def main() -> None:
    arguments = vars(_parser().parse_args())
    host, port = arguments.pop("host"), arguments.pop("port")
    name = arguments.pop("served_model_name") or str(arguments["folder"])
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        print(f"Cannot listen on {host}:{port}: {error}.", file=sys.stderr)  # noqa: T201
        sys.exit(PORT_TAKEN if getattr(error, "errno", None) == errno.EADDRINUSE else 1)

    # These are read when torch and tokenizers load. OpenMP's idle threads spin for
    # milliseconds by default, on cores that another process could use.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Caches of many sizes come and go, and would leave a GPU's memory in unusable pieces.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ["HF_HUB_OFFLINE"] = "1"

    from modelyard.services.predictor.process import serve

    serve(listener, name, Options(**arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m modelyard.services.predictor",
        description="Serve a model at /v1/completions, as vLLM does.",
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="an artifact, or a folder of safetensors weights")
    add("--served-model-name", metavar="NAME", help="the model's name in the API (default: DIR)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="the port to listen on (default: %(default)s)")
    add(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default=Options.device,
        help="where to compute (default: the GPU if there is one, even if the model does not fit)",
    )
    add(
        "--weights",
        choices=["auto", "stored", "fast"],
        default=Options.weights,
        help="stored keeps the artifact's width in memory (default: the fastest way that fits)",
    )
    add(
        "--adapters",
        type=Path,
        metavar="DIR",
        help="serve the LoRA in DIR/NAME to requests for the model NAME (default: no adapters)",
    )
    for flag, least, meaning in [
        ("max-model-len", 2, "most tokens in a prompt and its reply (default: the model's limit)"),
        ("max-num-seqs", 1, "most samples in one step (default: %(default)s)"),
        ("max-queued-requests", 1, "most requests that wait (default: %(default)s)"),
        ("prefix-cache-mb", 0, "memory for the prefixes of past requests (default: %(default)s)"),
        ("memory-bytes", 1, "most memory for weights, caches and activations (default: all free)"),
        ("max-lora-rank", 1, "the highest rank of an adapter (default: %(default)s)"),
    ]:
        default = getattr(Options, flag.replace("-", "_"))
        add(f"--{flag}", type=_AtLeast(least), default=default, metavar="N", help=meaning)
    return parser


class _AtLeast:
    def __init__(self, least: int) -> None:
        self._least = least

    def __call__(self, text: str) -> int:
        if not text.isdecimal() or int(text) < self._least:
            raise argparse.ArgumentTypeError(f"give a whole number, {self._least} or more")
        return int(text)


if __name__ == "__main__":
    main()
