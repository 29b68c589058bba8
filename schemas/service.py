"""Where a submission is served."""

from typing import Literal

from pydantic import BaseModel

Engine = Literal["predictor", "vllm"]

ENGINE_NAMES: dict[Engine, str] = {"predictor": "the predictor", "vllm": "vLLM"}


class ServiceFacts(BaseModel, frozen=True):
    name: str
    engine: Engine
    device: str
    """`cpu`, or a GPU as in `cuda:0`. On a cluster, a pod that has GPUs is `cuda`."""

    def describe(self) -> str:
        return f"{ENGINE_NAMES[self.engine]} on {self.device}"
